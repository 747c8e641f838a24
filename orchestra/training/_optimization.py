"""The optimiser and its schedule, whoever made them."""

import warnings
from typing import Any

from orchestra.backends import Backend, PlateauSchedule, RateSchedule, optimizer_settings
from orchestra.core import PLATEAU, Curve, TrainingArguments, settings_for
from orchestra.support import logger

_SETTING_OF_ARGUMENT = {
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "weight_decay": "weight_decay",
}


class Optimization:
    def __init__(
        self,
        backend: Backend,
        args: TrainingArguments,
        given: tuple[Any, Any],
        max_steps: int,
        *,
        resuming: bool,
    ) -> None:
        optimizer, scheduler = given
        self._args = args
        self._backend = backend
        self._is_default = optimizer is None
        self.optimizer = (
            backend.default_optimizer(args) if optimizer is None else backend.adopt(optimizer)
        )
        backend.begin_training(self.optimizer, args.seed, resuming=resuming)
        self.scheduler = (
            _schedule(self.optimizer, args, max_steps) if scheduler is None else scheduler
        )
        self._follows_metric = isinstance(self.scheduler, PlateauSchedule) or any(
            cls.__name__ == "ReduceLROnPlateau" for cls in type(self.scheduler).__mro__
        )

    def rate(self) -> float:
        return self._backend.rate(self.optimizer)

    def after_step(self) -> None:
        if not self._follows_metric:
            self.scheduler.step()

    def after_dropped_step(self) -> None:
        """The schedule follows `global_step`, which counts this step too."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            self.after_step()

    def after_evaluation(self, watched_value: float | None) -> None:
        if self._follows_metric and watched_value is not None:
            self.scheduler.step(watched_value)

    def kinds(self) -> dict[str, str]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": type(self.scheduler).__name__,
        }

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler.state_dict()}

    def lacks_groups_of(self, state: dict[str, Any]) -> bool:
        return len(self.optimizer.param_groups) < len(state["optimizer"].get("param_groups", ()))

    def drop_groups_added_since(self, state: dict[str, Any]) -> None:
        if groups := state["optimizer"].get("param_groups"):
            del self.optimizer.param_groups[len(groups) :]

    def restore(self, state: dict[str, Any], changed_arguments: set[str]) -> None:
        """Load the saved state, but let the arguments that the user changed take effect."""
        groups = self.optimizer.param_groups
        self._backend._restore_optimizer(self.optimizer, state["optimizer"])
        loaded = self.optimizer.param_groups
        # Loading makes new groups, but a callback may have kept one of the old.
        for old, new in zip(groups, loaded, strict=False):
            if old is not new:
                old.clear()
                old.update(new)
        loaded[: len(groups)] = groups[: len(loaded)]
        schedule = state["scheduler"]
        if self._is_default:
            self._apply_changes(changed_arguments)
            if "optim" in changed_arguments:
                logger.warning("The optimiser goes on as it was saved, fused or not.")
            if "learning_rate" in changed_arguments and isinstance(self.scheduler, RateSchedule):
                rates = [self._args.learning_rate] * len(schedule["base_lrs"])
                schedule = {**schedule, "base_lrs": rates}
            elif "learning_rate" in changed_arguments:
                for group in loaded:
                    group["lr"] = self._args.learning_rate
        self.scheduler.load_state_dict(schedule)

    def _apply_changes(self, changed_arguments: set[str]) -> None:
        settings = optimizer_settings(self._args)
        groups = self.optimizer.param_groups
        for argument in changed_arguments & _SETTING_OF_ARGUMENT.keys():
            name = _SETTING_OF_ARGUMENT[argument]
            for group in groups[:1] if name == "weight_decay" else groups:
                group.update({name: settings[name]} if name in settings else {})


def _schedule(optimizer: Any, args: TrainingArguments, max_steps: int) -> Any:
    kind = args.lr_scheduler_type
    settings = settings_for(kind, args.lr_scheduler_kwargs)
    if kind == PLATEAU:
        settings["mode"] = settings["mode"] or ("max" if args.greater_is_better else "min")
        return PlateauSchedule(optimizer, **settings)
    return RateSchedule(
        optimizer, Curve(kind, args.get_warmup_steps(max_steps), max_steps, settings)
    )

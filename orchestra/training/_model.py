"""`TrainedModel`: the model, its optimiser and their schedule, as one part of a run."""

import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestra.backends import Backend, PlateauSchedule, RateSchedule, optimizer_settings
from orchestra.callbacks import HookAdapter
from orchestra.checkpoint import EXTRA_STATE, Checkpoint, Contents, pack_state, whole
from orchestra.codec import Number, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.core import PLATEAU, Curve, TrainingArguments, settings_for
from orchestra.errors import ResumeError
from orchestra.lifecycle import Draft, Part, Resume
from orchestra.state import load_optimizer, overwritten
from orchestra.support import logger
from orchestra.training import _exporting

_NAMES_SHOWN = 5
_SETTING_OF_ARGUMENT = {
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "weight_decay": "weight_decay",
}


class TrainedModel(Part):
    def __init__(
        self,
        backend: Backend,
        hooks: HookAdapter,
        given: tuple[Any, Any],
        max_steps: int,
        *,
        resuming: bool,
        processor: Callable[[], Any] = lambda: None,
    ) -> None:
        """*given* are the user's optimiser and scheduler. A checkpoint gets `processor()`."""
        optimizer, scheduler = given
        args = self._args = hooks.args
        self.backend, self._hooks, self._processor = backend, hooks, processor
        self._place = backend._ranks.place if backend._ranks else whole
        self.gradient_norm: Number | None = 0.0
        """The latest step's, before clipping; or None while measuring it is put off."""
        self._optimizer_waits = False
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
        return self.backend.rate(self.optimizer)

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

    def measured_norm(self) -> float:
        """Measure the latest step's gradients if that was put off, and free their memory."""
        if self.gradient_norm is None:
            self.gradient_norm = self.backend.gradient_norm()
            self.backend.clear_gradients()
        return float(self.gradient_norm or 0.0)

    def weights(self) -> dict[str, Any]:
        return self.backend.weights()

    def parameters(self) -> list[Any]:
        model, torch = self._hooks.handler.model, sys.modules.get("torch")
        return list(model.parameters()) if torch and isinstance(model, torch.nn.Module) else []

    def save(self, draft: Draft) -> None:
        draft.record |= {"kinds": self._kinds(), "gradient_norm": self.measured_norm()}
        draft.common |= Contents.of("optimizer", state := self._state())
        draft.of_rank["model"] = state["model"]
        put_buffers_back = self.backend.hold_buffers() if draft.is_held else lambda: None

        def add_weights() -> None:
            put_buffers_back()
            draft.common |= Contents.of_weights(self.weights())

        draft.later(add_weights)

    def check_storable(self) -> None:
        pack_state("optimizer", self._state())
        pack_state("model", {name: v for name, v in self.weights().items() if not is_tensor(v)})

    def write_extras(self, folder: Path) -> None:
        _exporting.write_extras(self.backend, self._processor(), folder)

    def load(self, resume: Resume, *, after_hooks: bool = False) -> None:
        for role, kind in self._kinds().items():
            if kind != (saved := resume.record["kinds"][role]):
                raise ResumeError(
                    f"Cannot resume from {resume.checkpoint.path}: its {role} was a {saved}, and "
                    f"this one is a {kind}. Use the same kind, or load only the weights from its "
                    "model.safetensors and start a new run."
                )
        self._load_weights(resume.checkpoint)
        self._load_optimizer(resume, after_hooks=after_hooks)
        self.backend.clear_gradients()
        self.gradient_norm = resume.record["gradient_norm"]

    def reload(self, resume: Resume) -> None:
        if resume.is_exact and self._hooks.has_begin_listeners():
            self.load(resume, after_hooks=True)
        elif self._optimizer_waits:
            self._load_optimizer(resume, after_hooks=True)

    def load_best(self, checkpoint: Checkpoint) -> None:
        if kept := sorted(self.weights().keys() - self._load_weights(checkpoint)):
            logger.warning(
                f"{checkpoint.path.name} lacks {kept[0]} and any other weight that was thawed "
                "after it, so those keep their last values. Use from_pretrained for the best model."
            )

    def _kinds(self) -> dict[str, str]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": type(self.scheduler).__name__,
        }

    def _state(self) -> dict[str, Any]:
        optimizer, scheduler = self.optimizer.state_dict(), self.scheduler.state_dict()
        return {"optimizer": optimizer, "scheduler": scheduler, "model": self.backend.snapshot()}

    def _load_weights(self, checkpoint: Checkpoint) -> set[str]:
        """Read each straight into the model's own. Return their names."""
        extra = checkpoint.read(EXTRA_STATE) if checkpoint.has(EXTRA_STATE) else {}
        with checkpoint.arrays("model", self._place) as saved:
            shapes = saved.shapes | {name: getattr(v, "shape", ()) for name, v in extra.items()}
            current = self.backend.weights_like(shapes)
            if difference := _weights_difference(shapes, current):
                raise ResumeError(
                    f"Cannot load {checkpoint.path} into this model: {difference}. Build the model "
                    "as it was, or start a new run by leaving out resume_from_checkpoint."
                )
            self.backend.load_weights({n: overwritten(current[n], saved[n]) for n in saved} | extra)
        return set(shapes)

    def _load_optimizer(self, resume: Resume, *, after_hooks: bool) -> None:
        saved: dict[str, Any] = {}

        def load() -> None:
            saved.update(resume.checkpoint.read("optimizer", self._place))
            self.backend.restore(resume.of_rank()["model"] if resume.own_file else saved["model"])
            groups, count = (
                self.optimizer.param_groups,
                len(saved["optimizer"].get("param_groups", ())),
            )
            if resume.is_rollback and count:
                del groups[count:]
            # A group that a begin hook added is about to be added again, which torch would refuse.
            self._optimizer_waits = len(groups) < count and not after_hooks
            if not self._optimizer_waits:
                self.backend.add_missing_groups(saved["model"])
                self.backend._restore_optimizer(self.optimizer, saved["optimizer"])

        try:
            load_optimizer(self.optimizer, load)
            if not self._optimizer_waits:
                self._load_schedule(saved["scheduler"], set(resume.changes))
        except ResumeError:
            raise
        except ValueError as error:
            raise ResumeError(
                f"Cannot load the optimiser state of {resume.checkpoint.path}: {error}. "
                "Build the optimiser with the parameter groups that it had when the run began."
            ) from error

    def _load_schedule(self, schedule: dict[str, Any], changed_arguments: set[str]) -> None:
        """The arguments that the user has changed take effect."""
        if self._is_default:
            self._apply_changes(changed_arguments)
            if "optim" in changed_arguments:
                logger.warning("The optimiser goes on as it was saved, fused or not.")
            if "learning_rate" in changed_arguments and isinstance(self.scheduler, RateSchedule):
                rates = [self._args.learning_rate] * len(schedule["base_lrs"])
                schedule = {**schedule, "base_lrs": rates}
            elif "learning_rate" in changed_arguments:
                for group in self.optimizer.param_groups:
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


def _weights_difference(saved: Mapping[str, Any], current: dict[str, Any]) -> str | None:
    """*saved* has the shapes."""
    for names, verdict in [
        (current.keys() - saved.keys(), "it lacks"),
        (saved.keys() - current.keys(), "the model lacks"),
    ]:
        if names:
            more = " and more" * (len(names) > _NAMES_SHOWN)
            return f"{verdict} {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}"
    for name, shape in saved.items():
        if is_unmaterialized(current[name]):
            continue
        old, new = tuple(shape), tuple(getattr(current[name], "shape", ()))
        if old != new:
            return f"{name} was saved with shape {old}, and now has shape {new}"
    return None

"""`OwnSteps`: publishes the steps of a user's loop, and what it logs and evaluates."""

from collections.abc import Mapping
from typing import Any

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.codec import Deferred, to_plain
from orchestra.distributed import ProcessGroup
from orchestra.lifecycle._best import judge, watched_value
from orchestra.lifecycle._own_loop.hazards import warn_of_persistent_workers
from orchestra.lifecycle._own_loop.logs import StepLogs
from orchestra.state import digests
from orchestra.support import logger

_SIGN_OF_KEYWORD = {"model": "forward", "optimizer": "param_groups", "lr_scheduler": "get_last_lr"}


class OwnSteps:
    def __init__(self, hooks: HookAdapter, ranks: ProcessGroup) -> None:
        self._hooks, self._ranks, self._fold = hooks, ranks, hooks.fold
        self.logs = StepLogs()
        self.evaluations: list[dict[str, Any]] = []
        """Those that wait for the end of their step or epoch."""
        self.has_improved = False
        """Whether one of those is a new best."""
        self.is_under_way = self._has_evaluated = False
        self.batches: list[Any] = []
        self.batch_digest: int | None = None
        self._parts: Mapping[str, Any] = {}
        self._part_names: dict[str, str] = {}
        self._item: Any = None
        self._loss: Any = None
        self._rate: Any = None
        hooks.handler._step_value = self._value_for

    def offer_to_hooks(self, parts: Mapping[str, Any], objects: list[Any]) -> None:
        """A keyword is the part of its name, or else the only one of its kind."""
        self._parts, names = parts, {id(part): name for name, part in parts.items()}
        for keyword, sign in _SIGN_OF_KEYWORD.items():
            found = [each for each in objects if hasattr(each, sign)]
            offered = parts.get(keyword, found[0] if len(found) == 1 else None)
            setattr(self._hooks.handler, keyword, offered)
            if id(offered) in names:
                self._part_names[keyword] = names[id(offered)]

    def begin(self, item: Any, batches: list[Any]) -> None:
        self._item, self.batches, self.is_under_way = item, batches, True
        self.batch_digest = digests.of_batch(batches) if batches else None
        handler = self._hooks.handler
        for keyword, name in self._part_names.items():  # the loop may have built a new one
            if (part := self._parts.get(name)) is not getattr(handler, keyword):
                setattr(handler, keyword, part)
        self._hooks.bus.publish(events.StepBegan(step=self._fold.state.global_step + 1))
        groups = getattr(handler.optimizer, "param_groups", None)
        self._rate = float(groups[0]["lr"]) if groups and "lr" in groups[0] else None

    def scale_rate(self, scale: float) -> None:
        self._rate = self._rate and self._rate * scale

    def end(self, share_of_epoch: float) -> None:
        numbers, state = self.logs.end_step(), self._fold.state
        self.is_under_way, self._loss = False, numbers.get("loss")
        if type(self._loss) is Deferred and self._hooks.has_loss_listeners():
            self._loss = float(self._loss)
        rate = numbers.get("learning_rate", self._rate)
        self._hooks.bus.publish(
            events.StepEnded(
                step=state.global_step + 1,
                epoch=max(self._fold.progress.epoch_index + share_of_epoch, float(state.epoch)),
                loss=self._loss,
                learning_rate=None if rate is None else float(rate),
                grad_norm=None,
            )
        )

    def note(self, values: dict[str, Any]) -> None:
        if self.is_under_way:
            self.logs.note(values)
        else:
            with self._hooks.bus._nested():
                self._hooks.log(to_plain(values, "logs"), "user")

    def note_evaluation(self, metrics: dict[str, Any]) -> None:
        plain = to_plain(metrics, "metrics")
        named = {f"eval_{name.removeprefix('eval_')}": value for name, value in plain.items()}
        watched_value(self._hooks.args, named)  # so that an error points to the user's line
        self.evaluations.append(named)
        if not self._has_evaluated:
            self._has_evaluated = True
            warn_of_persistent_workers()

    def log(self) -> bool:
        if logs := self.logs.take():
            if self._rate is not None:
                logs.setdefault("learning_rate", self._rate)
            self._hooks.log(logs, "training")
        return bool(logs)

    def evaluate(self) -> None:
        """Rank 0's evaluations count, so the others may leave theirs out."""
        hooks = self._hooks
        for metrics in self._ranks.from_leader(lambda: self.evaluations):
            hooks.log_evaluation(metrics)
            self.has_improved |= judge(hooks, watched_value(hooks.args, metrics))
            if self.has_improved and hooks.args.save_strategy != "no":
                hooks.set_flags(should_save=True)  # or the best step would seldom have a checkpoint

    def warn_of_unheard_evaluations(self) -> None:
        """Only the run's end shows that no `log_evaluation` follows."""
        state = self._fold.state
        is_awaited = self._hooks.args.metric_for_best_model and state.best_metric is None
        names = (name for entry in state.log_history for name in entry if name.startswith("eval_"))
        if is_awaited and not self._has_evaluated and (name := next(names, None)):
            logger.warning(
                f"Early stopping and the best model have had no evaluation to go by, since {name} "
                f"was given to run.log. Use run.log_evaluation({name}=...) instead."
            )

    def state(self) -> dict[str, Any]:
        return {"logs": self.logs.state(), "rate": self._rate}

    def restore(self, state: dict[str, Any]) -> None:
        self.logs.restore(state["logs"])
        self._rate = state["rate"]

    def _value_for(self, hook: str, keyword: str) -> Any:
        if keyword == "loss" and hook == "on_step_end" and self._loss is not None:
            return float(self._loss)
        return self._item if keyword == "batch" else None

"""`Resume`: the checkpoint that a run goes on from, and what has changed since it was saved."""

from collections.abc import Collection
from typing import Any

from orchestra import events
from orchestra.callbacks import HookAdapter, callback_states
from orchestra.checkpoint import Checkpoint
from orchestra.codec import strict_json
from orchestra.core import TrainerControl, is_at_limit, operational_in, stop_at_limit
from orchestra.errors import ResumeError
from orchestra.support import logger

_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
_LENGTHS = ("max_steps", "num_train_epochs", "train_batch_size")


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}"


def own_file(rank: int, name: str) -> str:
    return f"{rank_file(rank)}-{name}" if rank else name


class Resume:
    def __init__(
        self,
        checkpoint: Checkpoint,
        arguments: dict[str, Any],
        rank: int,
        *,
        keeps_stop: bool,
        is_rollback: bool,
    ) -> None:
        self.checkpoint, self.record = checkpoint, checkpoint.record
        self.is_rollback = is_rollback
        self.is_exact = (
            is_rollback or arguments.get("restore_callback_states_from_checkpoint") is None
        )
        """Whether the hooks that run a second time are undone, and stay out of the history."""
        self.stays_stopped: bool = keeps_stop and self.record["stop_requested"]
        self.evaluation_is_pending = bool(self.record.get("evaluation_is_pending"))
        saved = self.record["arguments"]
        if (was := saved.get("rank_invariant", False)) != arguments.get("rank_invariant", False):
            raise ResumeError(
                f"Cannot resume from {checkpoint.path}: the run began with rank_invariant={was}, "
                f"and keeps that, since its draws and sums depend on it. Set rank_invariant={was}, "
                "or load only the weights and start a new run."
            )
        self.changes = {
            name: [saved[name], value]
            for name, value in strict_json.differing(arguments, saved).items()
            if name in saved and name not in operational_in(arguments)
        }
        before, now = (
            (str(each["metric_for_best_model"]).removeprefix("eval_"), each["greater_is_better"])
            for each in (saved, arguments)
        )
        self.judges_anew = before != now and self.record["fold"]["state"]["best_metric"] is not None
        """Whether the best model so far was chosen by another metric."""
        self.own_file = rank_file(rank) if 0 < rank < self.record.get("ranks", 1) else None
        """None for rank 0, and for a rank that the run did not have, which follows it."""
        self.declared: list[str] = []
        """What else the user has changed in the open, which the parts add as they load."""
        self.found: list[str] = []
        """The paths of the state that was found to have changed, and has been restored."""
        self.ignored: list[str] = []
        """The changed arguments that have no effect."""
        self.mismatches: list[str] = []
        """Where the parts have found their loaded state to differ from the saved."""

    def declared_change(self, harmless: Collection[str]) -> str | None:
        """Say why the steps after the checkpoint need not be those of earlier attempts."""
        if changed := [name for name in self.changes if name not in harmless] + self.declared:
            return f"{', '.join(changed)} changed"
        if self.is_rollback:
            return "a rollback"
        return None if self.is_exact else "restore_callback_states_from_checkpoint is set"

    def of_rank(self) -> dict[str, Any]:
        """Return a new copy of what this rank had in `Draft.of_rank`."""
        return self.checkpoint.read(self.own_file) if self.own_file else {}

    def publish_changes(self, hooks: HookAdapter, plan: dict[str, Any]) -> None:
        publish, planned = hooks.bus.publish, hooks.fold.progress.planned
        kept = [name for name in _INTERVALS if plan[name] != planned[name]]
        changed = [
            f"{k} from {a!r} to {b!r}" for k, (a, b) in self.changes.items() if k not in kept
        ]
        if changed:
            logger.info(f"The resumed run changes {', '.join(changed)}.")
        if self.changes:
            publish(events.ArgumentsChanged(changes=self.changes))
        if self.judges_anew:
            logger.warning(
                "The best model is judged in another way now, so the search starts over."
            )
            for name in ("best_metric", "best_global_step", "best_model_checkpoint"):
                publish(events.StateWritten(name=name, value=None))
        if any(plan[name] != planned[name] for name in _LENGTHS):
            publish(events.Replanned(**{name: plan[name] for name in _LENGTHS}))
        for name in kept:
            logger.warning(
                f"{name} stays {planned[name]}, as it was saved, although the arguments "
                f"now give {plan[name]}."
            )

    def settle_flags(self, hooks: HookAdapter) -> None:
        """Give the control what was pending at the save, whatever was restored of it."""
        control = hooks.control
        if not self.is_exact:
            states = (self.of_rank() or self.record)["callbacks"]
            saved = callback_states.saved_control(states) or TrainerControl()
            # After a checkpoint, on_save, which clears this flag, is not repeated.
            control.should_save = self.evaluation_is_pending and saved.should_save
            control.should_evaluate |= self.evaluation_is_pending
            control.should_epoch_stop |= saved.should_epoch_stop
        if self.is_exact or self.stays_stopped:
            control.should_training_stop = self.stays_stopped
        if is_at_limit(hooks.fold.state):
            stop_at_limit(control)
        hooks.set_control(control)

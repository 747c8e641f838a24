"""The fold from events to state. It reads no clock, file or model, so a live run and a reader
of its journal get the same answer from the same code."""

import copy
from collections.abc import Callable
from typing import Any

import attrs

from orchestra import events
from orchestra.codec import Deferred, exact, is_flat, to_plain
from orchestra.core._state import TrainerState, located, relative


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Progress:
    """What the loop must remember beyond the public `TrainerState`."""

    planned: dict[str, Any] = attrs.Factory(dict)
    """The lengths and intervals as the arguments gave them; callbacks may change the state's."""
    epoch_index: int = -1
    steps_in_epoch: int = 0
    in_epoch: bool = False
    epoch_complete: bool = True
    total_loss: float = 0.0
    unlogged_loss: float = 0.0
    unlogged_steps: int = 0
    learning_rate: float = 0.0
    step_is_rejected: bool = False
    rejected_steps: int = 0
    rollbacks: list[dict[str, Any]] = attrs.Factory(list)
    """The fields of each `RolledBack`."""


class Fold:
    """The state after the events applied so far. *run_folder* locates checkpoint names.

    The state is advanced in place, since callbacks keep references to it. Writes go through
    `vars` and the base `list`, which callbacks' writes do not, so that only theirs are noticed.
    """

    _awaited_loss: Deferred | None

    def __init__(self, run_folder: str, rank: int = 0, local_rank: int = 0) -> None:
        self._of_process = (
            {"is_world_process_zero": False, "is_local_process_zero": local_rank == 0}
            if rank
            else {}
        )
        self.reset(run_folder)

    def reset(self, run_folder: str) -> None:
        self.run_folder, self.state, self.progress = run_folder, TrainerState(), Progress()
        vars(self.state).update(self._of_process)
        self._awaited_loss = None

    @staticmethod
    def event_types() -> list[type[events.Event]]:
        """Return the types of the events that change a fold."""
        return list(_RULES)

    def apply(self, event: events.Event) -> None:
        if rule := _RULES.get(type(event)):
            rule(self, event)

    def settled(self) -> Progress:
        """Return the progress with the latest loss in its sums, waiting for that if need be."""
        if (awaited := self._awaited_loss) is not None:
            self._awaited_loss = None
            self._add_loss(float(awaited))
        return self.progress

    def snapshot(self, *, logs: bool = True) -> dict[str, Any]:
        """Return the fold as plain data, perhaps without the *logs*, which grow with the run."""
        state = {**vars(self.state)} if logs else {**vars(self.state), "log_history": []}
        state["best_model_checkpoint"] = relative(state["best_model_checkpoint"], self.run_folder)
        plain = to_plain(state, "state", is_new=False)
        return {"state": plain, "progress": attrs.asdict(self.settled())}

    def restore(self, snapshot: dict[str, Any]) -> None:
        logs = snapshot["state"]["log_history"]
        snapshot = copy.deepcopy({**snapshot, "state": {**snapshot["state"], "log_history": []}})
        state = vars(self.state)
        history = state["log_history"]
        if not exact.are_same(history, logs):  # a resume restores twice, and the log may be long
            copies = [dict(each) if is_flat(each) else copy.deepcopy(each) for each in logs]
            list.__setitem__(history, slice(None), copies)
        state.clear()
        state.update(vars(TrainerState()), **snapshot["state"] | {"log_history": history})
        state.update(self._of_process)
        state["best_model_checkpoint"] = located(state["best_model_checkpoint"], self.run_folder)
        self.progress, self._awaited_loss = Progress(**snapshot["progress"]), None

    def _planned(self, event: events.TrainBegan | events.Replanned) -> None:
        plan = attrs.asdict(event)  # type: ignore[arg-type]
        vars(self.state).update(plan)
        self.progress.planned.update(plan)

    def _epoch_began(self, event: events.EpochBegan | events.EpochRestarted) -> None:
        self.progress.epoch_index = event.index
        self.progress.steps_in_epoch = 0
        self.progress.in_epoch = True

    def _step_ended(self, event: events.StepEnded) -> None:
        state, progress = self.state.__dict__, self.progress
        state["global_step"] = event.step
        state["epoch"] = event.epoch
        progress.in_epoch = True
        progress.steps_in_epoch += 1
        progress.learning_rate = event.learning_rate or 0.0
        if progress.step_is_rejected:
            progress.step_is_rejected = False
            return
        if event.loss is None:
            return
        progress.unlogged_steps += 1
        if self._awaited_loss is not None:
            self.settled()
        loss: Any = event.loss
        if type(loss) is Deferred:
            self._awaited_loss = loss
        else:
            self._add_loss(loss)

    def _step_rejected(self, event: events.StepRejected | events.Steered) -> None:
        self.progress.step_is_rejected = True
        self.progress.rejected_steps += 1

    def _steered(self, event: events.Steered) -> None:
        if event.command == "skip" and not self.progress.step_is_rejected:
            self._step_rejected(event)

    def _rolled_back(self, event: events.RolledBack) -> None:
        self.progress.rollbacks.append(attrs.asdict(event))  # type: ignore[arg-type]

    def _batches_dropped(self, event: events.BatchesDropped) -> None:
        self.progress.steps_in_epoch += 1

    def _add_loss(self, loss: float) -> None:
        self.progress.total_loss += loss
        self.progress.unlogged_loss += loss

    def _epoch_ended(self, event: events.EpochEnded) -> None:
        vars(self.state)["epoch"] = event.epoch
        self.progress.in_epoch = False
        self.progress.epoch_complete = event.complete

    def _logged(self, event: events.Logged) -> None:
        logs = to_plain(event.logs, "logs", is_new=False)
        list.append(self.state.log_history, {**logs, "step": event.step})
        if event.source == "training":
            self.settled().unlogged_loss = 0.0
            self.progress.unlogged_steps = 0

    def _best_improved(self, event: events.BestImproved) -> None:
        vars(self.state)["best_metric"] = event.value
        if event.best_global_step is not None:
            vars(self.state)["best_global_step"] = event.best_global_step

    def _save_began(self, event: events.SaveBegan) -> None:
        state = vars(self.state)
        state["stateful_callbacks"] = copy.deepcopy(event.stateful_callbacks)
        if event.best_checkpoint is not None:
            state["best_model_checkpoint"] = located(event.best_checkpoint, self.run_folder)

    def _state_written(self, event: events.StateWritten) -> None:
        value = copy.deepcopy(event.value)
        is_path = event.name == "best_model_checkpoint"
        vars(self.state)[event.name] = located(value, self.run_folder) if is_path else value

    def _log_history_written(self, event: events.LogHistoryWritten) -> None:
        entries = copy.deepcopy(event.entries)
        list.__setitem__(self.state.log_history, slice(event.start, None), entries)

    def _state_restored(self, event: events.StateRestored) -> None:
        self.restore(event.snapshot)


# By exact type: TrainResumed and EpochResumed repeat an announcement and change nothing.
_RULES: dict[type[events.Event], Callable[[Fold, Any], None]] = {
    events.TrainBegan: Fold._planned,
    events.Replanned: Fold._planned,
    events.EpochBegan: Fold._epoch_began,
    events.EpochRestarted: Fold._epoch_began,
    events.StepEnded: Fold._step_ended,
    events.StepRejected: Fold._step_rejected,
    events.Steered: Fold._steered,
    events.RolledBack: Fold._rolled_back,
    events.BatchesDropped: Fold._batches_dropped,
    events.EpochEnded: Fold._epoch_ended,
    events.Logged: Fold._logged,
    events.BestImproved: Fold._best_improved,
    events.SaveBegan: Fold._save_began,
    events.StateWritten: Fold._state_written,
    events.LogHistoryWritten: Fold._log_history_written,
    events.StateRestored: Fold._state_restored,
}

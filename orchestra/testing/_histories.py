"""Draws the history of a run without training one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from hypothesis import strategies as st

from orchestra import events
from orchestra.checkpoint import checkpoint_name
from orchestra.core import TrainerControl
from orchestra.dataset import NumpySlicesDataset
from orchestra.support import checks

Events = Iterator[events.Event]

_FAULTS = [("nan", math.nan), ("infinity", math.inf), ("spike", 1e6), ("gradients", 1.0)]

_usual_numbers = st.floats(0, 10)
_numbers = _usual_numbers | st.floats()
_names = st.sampled_from(["note", "eval_f1", "a/b", "größe", 'a "name"\n'])
_plain_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | _numbers | _names,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_names, inner, max_size=3),
    max_leaves=4,
)
_plain_dicts = st.dictionaries(_names, _plain_values, max_size=2)


def event_histories(*, max_steps: int = 8) -> st.SearchStrategy[list[events.Event]]:
    """Draw the events of a whole run of up to *max_steps* steps, in an order that a Trainer has.

    Losses and metrics may be NaN or infinite, and callbacks' writes come between the loop's
    events. Some runs have a `LossGuardCallback`, which skips, stops or rolls back. Any start of a
    history is that of a killed run::

        @given(event_histories())
        def test_my_subscriber(history):
            bus = EventBus()
            bus.subscribe(events.StepEnded, MySubscriber())
            for event in history:
                bus.publish(event)
    """
    return _histories(checks.whole("max_steps", max_steps, 1))


@st.composite
def _histories(draw: st.DrawFn, most_steps: int) -> list[events.Event]:
    return list(_ImaginedRun(draw, most_steps).history())


class _ImaginedRun:
    def __init__(self, draw: st.DrawFn, most_steps: int) -> None:
        self._draw = draw
        self._max_steps = draw(st.integers(1, most_steps))
        self._rows, self._batch_size = draw(st.integers(1, 9)), draw(st.integers(1, 3))
        self._accumulation = draw(st.integers(1, 3))
        self._intervals = {
            name: draw(st.integers(1, 4)) for name in ("logging_steps", "eval_steps", "save_steps")
        }
        self._guard_action = draw(st.sampled_from([None, None, "skip", "stop", "rollback"]))
        self._offsets = range(0, self._rows, self._batch_size)
        self._steps_per_epoch = math.ceil(len(self._offsets) / self._accumulation)
        self._epochs = math.ceil(self._max_steps / self._steps_per_epoch)
        self._step = self._log_count = self._saved_step = 0
        self._epoch = 0.0
        self._best: tuple[float, int] | None = None
        self._has_loss_to_log = self._was_stopped = False

    def history(self) -> Events:
        yield events.TrainBegan(
            max_steps=self._max_steps,
            num_train_epochs=self._epochs,
            train_batch_size=self._batch_size,
            **self._intervals,
        )
        for index in itertools.takewhile(lambda _: self._goes_on, itertools.count()):
            yield from self._whole_epoch(index)
        yield self._logged("summary", train_loss=self._draw(_numbers))
        yield events.TrainEnded(step=self._step)

    @property
    def _goes_on(self) -> bool:
        return self._step < self._max_steps and not self._was_stopped

    def _whole_epoch(self, index: int) -> Events:
        yield events.EpochBegan(index=index)
        if index == 0:
            data = NumpySlicesDataset(np.zeros(self._rows)).batch(self._batch_size)
            seed = self._draw(st.integers(0, checks.MAX_SEED))
            yield events.PipelineStarted(plan=data._plan.describe(), seed=seed)
        yield events.DataEpochBegan(index=index)
        offsets, done = self._offsets, 0
        while done < len(offsets) and self._goes_on:
            taken = offsets[done : done + self._accumulation]
            rows = list(range(taken[0], min(taken[-1] + self._batch_size, self._rows)))
            ran_out = [events.DataEpochEnded(index=index)] * (len(taken) < self._accumulation)
            place, done = done // self._accumulation, done + len(taken)
            if place and self._saved_step == self._step and self._guard_acts("rollback"):
                yield self._rolled_back(rows, index, place)
                yield from ran_out
                yield from self._dropped(index, place)
                continue
            for offset in taken:
                count = min(self._batch_size, self._rows - offset)
                yield events.BatchDelivered(first=index * self._rows + offset, count=count)
            yield from ran_out
            self._step, self._epoch = self._step + 1, index + done / len(offsets)
            yield from self._whole_step(len(taken), rows)
            yield from self._what_is_due()
        if self._goes_on and len(offsets) % self._accumulation == 0:
            yield events.DataEpochEnded(index=index)
        epoch = index + done / len(offsets)
        yield events.EpochEnded(index=index, epoch=epoch, complete=done == len(offsets))

    def _whole_step(self, batch_count: int, rows: list[int]) -> Events:
        step, draw = self._step, self._draw
        yield events.StepBegan(step=step)
        yield from self._writes("on_step_begin")
        yield from [events.SubstepEnded(step=step)] * (batch_count - 1)
        yield events.GradientsReady(step=step)
        if self._guard_acts("skip", "stop"):
            yield (rejected := events.StepRejected(step=step, **self._fault(rows)))
            loss, self._was_stopped = rejected.loss, rejected.action == "stop"
        else:
            yield events.OptimizerStepped(step=step)
            # A guard lets no other loss through.
            loss = draw(_usual_numbers if self._guard_action else _numbers)
            self._has_loss_to_log = True
        if self._was_stopped:
            flags = {"should_training_stop": True}
            yield events.ControlWritten(hook="on_pre_optimizer_step", flags=flags)
        yield events.StepEnded(
            step=step,
            epoch=self._epoch,
            loss=loss,
            learning_rate=draw(st.floats(0, 1)),
            grad_norm=draw(st.none() | _numbers.map(abs)),
        )
        yield from self._writes("on_step_end")

    def _guard_acts(self, *actions: str) -> bool:
        return self._guard_action in actions and self._draw(st.booleans())

    def _fault(self, rows: list[int]) -> dict[str, Any]:
        reason, loss = self._draw(st.sampled_from(_FAULTS))
        origin = {"rows": rows, "sources": [0] * len(rows), "files": [None] * len(rows)}
        return {"loss": loss, "reason": reason, "action": self._guard_action, **origin}

    def _rolled_back(self, rows: list[int], epoch_index: int, place: int) -> events.RolledBack:
        """Return from the step after a checkpoint. What that step published is superseded."""
        step, self._saved_step = self._step, 0
        return events.RolledBack(
            step=step + 1,
            to_step=step,
            epoch_index=epoch_index,
            dropped=[place],
            **self._fault(rows),
        )

    def _dropped(self, epoch_index: int, place: int) -> Events:
        yield events.BatchesDropped(epoch_index=epoch_index, index=place)
        steps_left = (self._epochs - epoch_index) * self._steps_per_epoch - (place + 1)
        if self._step + steps_left < self._max_steps:
            self._epochs += 1
            yield events.StateWritten(name="num_train_epochs", value=self._epochs)

    def _what_is_due(self) -> Events:
        logs, evaluates, saves = (self._step % each == 0 for each in self._intervals.values())
        saves |= self._step == self._max_steps
        flags = {
            "should_training_stop": self._step == self._max_steps and not self._was_stopped,
            "should_save": saves,
            "should_evaluate": evaluates,
            "should_log": logs,
        }
        if raised := {name: True for name, is_set in flags.items() if is_set}:
            yield events.ControlWritten(hook="on_step_end", flags=raised)
        if logs and self._has_loss_to_log:
            self._has_loss_to_log = False
            names = ("loss", "grad_norm", "learning_rate")
            yield self._logged("training", **{name: self._draw(_numbers) for name in names})
            yield from self._writes("on_log")
        if evaluates:
            yield from self._evaluation()
        if saves:
            yield from self._save()

    def _evaluation(self) -> Events:
        loss = self._draw(_numbers)
        yield events.PredictionStepped(index=0)
        yield (logged := self._logged("evaluation", eval_loss=loss))
        yield events.Evaluated(step=self._step, metrics=dict(logged.logs))
        if not math.isnan(loss) and (self._best is None or loss < self._best[0]):
            self._best = loss, self._step
            yield events.BestImproved(value=loss, best_global_step=self._step)

    def _save(self) -> Events:
        step = self._saved_step = self._step
        control = TrainerControl(should_training_stop=not self._goes_on, should_save=True)
        states = {
            "Imagined": {"attributes": self._draw(_plain_dicts)},
            "TrainerControl": control.state(),
        }
        best = self._best and self._best[1]
        is_saved = best and (best == step or best % self._intervals["save_steps"] == 0)
        best_name = checkpoint_name(best) if best and is_saved else None
        yield events.SaveBegan(step=step, stateful_callbacks=states, best_checkpoint=best_name)
        yield events.Saved(step=step, name=checkpoint_name(step))

    def _logged(self, source: Any, **logs: Any) -> events.Logged:
        self._log_count += 1
        return events.Logged(step=self._step, source=source, logs={**logs, "epoch": self._epoch})

    def _writes(self, hook: str) -> Events:
        """Yield what a callback may have done in *hook*, which most often is nothing."""
        draw = self._draw
        match draw(st.sampled_from([None, None, None, None, "state", "history", "logs"])):
            case "state":
                yield events.StateWritten(name="trial_params", value=draw(_plain_dicts))
            case "history":
                start = draw(st.integers(0, self._log_count))
                entries = draw(st.lists(_plain_dicts, min_size=1, max_size=2))
                self._log_count = start + len(entries)
                yield events.LogHistoryWritten(start=start, entries=entries)
            case "logs" if hook == "on_log":
                yield events.LogsWritten(hook=hook, written=draw(_plain_dicts), removed=["loss"])

"""The one loop. It owns time, and publishes what happens; a `Policy` says what else is due."""

from time import perf_counter
from typing import Any, Protocol

from orchestra import events
from orchestra.backends import Backend
from orchestra.codec import Deferred, Number, weighted_sum
from orchestra.core import Fold, is_at_limit
from orchestra.support import logger
from orchestra.training._batches import Feed, SizedBatch, Weights
from orchestra.training._optimization import Optimization
from orchestra.training._stopwatch import Stopwatch


class Policy(Protocol):
    """What a front end, such as the Trainer, decides for the loop."""

    def act(self) -> None:
        """Do what is due after a step or an epoch, such as logging, evaluating and saving."""

    def between_steps(self) -> None:
        """All that was due is done, and training is about to go on. A resume could start here."""

    def leaves_epoch(self) -> bool:
        """Tell whether the rest of this epoch's data is given up."""

    def stops(self) -> bool:
        """Tell whether training is to end, once the epoch has been closed."""

    def touches_gradients(self) -> bool:
        """Tell whether any handler listens for `GradientsReady` or `OptimizerStepped`."""

    def reads_loss(self) -> bool:
        """Tell whether any handler needs a step's loss at once, so that the device is awaited."""

    def reads_outputs(self) -> bool:
        """Tell whether any handler needs the model's outputs, so that they are kept."""


class Guard(Protocol):
    """Keeps bad steps from the weights."""

    def before_fetch(self) -> None:
        """Pass over the batches that are not to be trained on."""

    def before_forward(self) -> None:
        """Keep whatever running the model may spoil."""

    def rejects(self, step: int, loss: float, gradient_norm: float) -> bool:
        """Tell whether the step's update is dropped."""


class Loop:
    """All that it must remember is in the fold, so a restored fold is a resumed loop."""

    def __init__(
        self,
        *,
        bus: events.EventBus,
        fold: Fold,
        backend: Backend,
        optimization: Optimization,
        feed: Feed,
        accumulation: int,
        max_grad_norm: float,
    ) -> None:
        self._publish = bus.publish
        self._fold = fold
        self._backend = backend
        self._optimization = optimization
        self._feed = feed
        self._accumulation = accumulation
        self._max_grad_norm = max_grad_norm
        self._gradients_last = accumulation == 1 and backend.apply_keeps_gradients()
        self._gradient_norm: Number | None = 0.0
        self.rows_trained = 0
        """In this attempt."""
        self.batches: list[SizedBatch] = []
        """Those of the step under way, or of the latest."""
        self.loss: Number = 0.0
        """That of the latest step, or between its batches that of the latest batch."""
        self._batch: Any = None
        self.stopwatch = Stopwatch(bus.publish)
        self.guard: Guard | None = None

    def run(self, policy: Policy, *, in_epoch: bool = False) -> None:
        """Train to the end; with *in_epoch*, from the middle of the fold's current epoch."""
        fold = self._fold
        self.stopwatch.start()
        if in_epoch and not self._finish_epoch(policy, resumed=True):
            return
        while self._has_epochs_left():
            index = fold.progress.epoch_index + 1
            self._feed.executor.go_to_epoch(index)
            self._publish(events.EpochBegan(index=index))
            if not self._finish_epoch(policy):
                return

    def release_gradients(self) -> None:
        """Measure the latest step's gradients if that was put off, and free their memory."""
        if self._gradient_norm is None:
            self._gradient_norm = self._backend.gradient_norm()
            self._backend.clear_gradients()

    @property
    def gradient_norm(self) -> float:
        """The latest step's, before clipping."""
        self.release_gradients()
        return float(self._gradient_norm or 0.0)

    @gradient_norm.setter
    def gradient_norm(self, norm: float) -> None:
        self._gradient_norm = norm

    def step_value(self, hook: str, keyword: str) -> Any:
        """Return `batch`, `loss` or `outputs` for a hook of the step under way."""
        if hook == "on_step_begin":
            batch, size = self.batches[0]
            return batch if keyword == "batch" and size else None
        if keyword == "loss":
            return float(self.loss)
        return self._batch if keyword == "batch" else self._backend.outputs

    def _has_epochs_left(self) -> bool:
        state, index = self._fold.state, self._fold.progress.epoch_index
        return index + 1 < state.num_train_epochs and not is_at_limit(state)

    def _finish_epoch(self, policy: Policy, *, resumed: bool = False) -> bool:
        """Take the epoch's remaining steps and close it. Return whether training goes on."""
        index = self._fold.progress.epoch_index
        # A checkpoint is written before the stop flags are read, so a resume reads them first.
        going = not (resumed and (policy.leaves_epoch() or policy.stops()))
        while going and (batches := self._fetch(index)):
            if self._step(batches, policy):
                policy.act()
            if going := not (policy.leaves_epoch() or policy.stops()):
                policy.between_steps()
        was_empty = going and self._fold.progress.steps_in_epoch == 0
        if was_empty:
            self._report_empty_epoch(index)
        ran_out = self._feed.executor.epoch > index
        epoch = index + 1.0 if ran_out else self._fold.state.epoch
        complete = ran_out or epoch >= index + 1 or policy.leaves_epoch()
        if complete:
            self._feed.executor.leave_epoch()
        self._publish(events.EpochEnded(index=index, epoch=float(epoch), complete=complete))
        policy.act()
        if going := not (was_empty or policy.stops()) and self._has_epochs_left():
            policy.between_steps()
        return going

    def _fetch(self, epoch: int) -> list[SizedBatch]:
        asked_at = perf_counter()
        if self.guard:
            self.guard.before_fetch()
        batches = self._feed.take(epoch, self._accumulation)
        self.stopwatch.note_wait(asked_at, for_step=bool(batches))
        self.batches = batches or self.batches
        return batches

    def _step(self, batches: list[SizedBatch], policy: Policy) -> bool:
        """Take one step. Return False if a stop left it unfinished."""
        publish, backend = self._publish, self._backend
        step = self._fold.state.global_step + 1
        publish(events.StepBegan(step=step))
        backend.keeps_outputs = policy.reads_outputs()
        backend.begin_step(step)
        if self.guard:
            self.guard.before_forward()
        self._gradient_norm = self._gradient_norm or 0.0
        batch, rows = batches[0]
        if len(batches) == 1 and not backend._ranks and (count := backend.label_count(batch)) != 0:
            self._batch, backend.step_label_count = batch, count
            loss: Any = backend.accumulate(batch, 1.0)
        else:
            weights = self._feed.weigh(batches)
            loss, rows = self._accumulate(step, weights, policy), weights.rows
        if loss is None:
            backend.clear_gradients()
            return False
        self.loss = loss
        rate, clipped_from = self._update(step, policy)
        self.rows_trained += rows
        if Deferred in (type(loss), type(clipped_from)) and policy.reads_loss():
            loss, clipped_from = float(loss), clipped_from and float(clipped_from)
        epoch = self._epoch_after_step()
        publish(
            events.StepEnded(
                step=step, epoch=epoch, loss=loss, learning_rate=rate, grad_norm=clipped_from
            )
        )
        return True

    def _update(self, step: int, policy: Policy) -> tuple[float, Any]:
        """Clip and apply the gradients. Return the rate, and their norm if they were clipped."""
        backend = self._backend
        clipped_from = backend.clip(self._max_grad_norm) if self._max_grad_norm else None
        is_watched = policy.touches_gradients() or self.guard is not None
        norm = self._norm_if_needed_now(is_watched) if clipped_from is None else clipped_from
        # The end of a step implies these two events, so the journal has them either way.
        if is_watched:
            self._publish(events.GradientsReady(step=step))
        rate = self._optimization.rate()
        if self.guard and self._is_rejected(self.guard, step, policy, norm):
            norm = self._gradient_norm  # a log has that of the last step which counted
            self._optimization.after_dropped_step()
        else:
            was_skipped = backend.apply()
            if is_watched:
                self._publish(events.OptimizerStepped(step=step))
            if not was_skipped:
                self._optimization.after_step()
        backend.clear_gradients(keep=norm is None)
        self._gradient_norm = norm
        return rate, clipped_from

    def _accumulate(self, step: int, weights: Weights, policy: Policy) -> Number | None:
        backend, ranks, batches = self._backend, self._backend._ranks, self.batches
        backend.step_label_count = weights.label_count
        terms = []
        for index, ((batch, size), share) in enumerate(zip(batches, weights.shares, strict=True)):
            if index:
                self._publish(events.SubstepEnded(step=step))
                # Ranks learn of each other's flags only once the step is over.
                if not ranks and (policy.leaves_epoch() or policy.stops()):
                    return None
            if ranks:
                ranks.closes_step = index == len(batches) - 1
            self._batch, self.loss = batch if size else None, backend.accumulate(batch, share)
            terms.append((share, self.loss))
        return ranks.mean_loss(weighted_sum(terms)) if ranks else weighted_sum(terms)

    def _is_rejected(self, guard: Guard, step: int, policy: Policy, norm: Number | None) -> bool:
        if norm is None or policy.touches_gradients():
            norm = self._backend.gradient_norm()
        return guard.rejects(step, float(self.loss), float(norm))

    def _norm_if_needed_now(self, is_watched: bool) -> Number | None:
        """Without clipping only a log needs the norm, which can cost as much as a small step.

        So it waits until it is asked for, as long as the gradients are sure to last that long.
        """
        can_wait = self._gradients_last and not is_watched
        return None if can_wait else self._backend.gradient_norm()

    def _epoch_after_step(self) -> float:
        progress, batch_count = self._fold.progress, self._feed.batches_per_epoch
        if batch_count is None:
            return float(progress.epoch_index)
        done = min((progress.steps_in_epoch + 1) * self._accumulation, batch_count)
        return progress.epoch_index + done / batch_count

    def _report_empty_epoch(self, index: int) -> None:
        if index == 0:
            raise ValueError(
                "train_dataset is empty: its first pass gave no batch. Check the source, and "
                "that it has a whole batch if dataloader_drop_last is set."
            )
        logger.warning(
            f"Training ends at step {self._fold.state.global_step}: train_dataset gave no batch "
            f"in its pass number {index + 1}. An iterator can be read only once; give an "
            "iterable, or a function that returns a new iterator."
        )

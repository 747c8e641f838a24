"""One step of the loop: forward and backward on each batch, and then the update."""

from typing import Any

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.codec import Deferred, Number, weighted_sum
from orchestra.core import batches_a_step
from orchestra.lifecycle import StepOrders, scaled_rates
from orchestra.training._batches import Feed, SizedBatch, Weights
from orchestra.training._guard import Guard
from orchestra.training._model import TrainedModel


class Step:
    def __init__(
        self, hooks: HookAdapter, model: TrainedModel, feed: Feed, orders: StepOrders
    ) -> None:
        self._hooks, self._model, self._feed, self._orders = hooks, model, feed, orders
        self._publish, self._fold, self._backend = hooks.bus.publish, hooks.fold, model.backend
        self.accumulation = batches_a_step(hooks.args)
        self._max_grad_norm = hooks.args.max_grad_norm
        self._gradients_last = (
            hooks.args.gradient_accumulation_steps == 1 and model.backend.apply_keeps_gradients()
        )
        self._optimizer_with_modes = model.evaluated.optimizer
        self.rows_trained = 0
        """In this attempt."""
        self.batches: list[SizedBatch] = []
        """Those of the step under way, or of the latest."""
        self.loss: Number = 0.0
        """That of the latest step, or between its batches that of the latest batch."""
        self._batch: Any = None
        self.guard: Guard | None = None

    def value_for(self, hook: str, keyword: str) -> Any:
        """Return `batch`, `loss` or `outputs` for a hook of the step under way."""
        if hook == "on_step_begin":
            batch, size = self.batches[0]
            return batch if keyword == "batch" and size else None
        if keyword == "loss":
            return float(self.loss)
        return self._batch if keyword == "batch" else self._backend.outputs

    def take(self, batches: list[SizedBatch]) -> bool:
        """Take one step. Return False if a stop left it unfinished."""
        publish, backend = self._publish, self._backend
        self.batches, step = batches, self._fold.state.global_step + 1
        publish(events.StepBegan(step=step))
        backend.keeps_outputs = self._hooks.handler._wants("outputs")
        if self._optimizer_with_modes is not None:
            self._optimizer_with_modes.train()
        backend.begin_step(step)
        if self.guard or self._orders.skips:
            self._put_buffers_back = backend.hold_buffers()
        self._model.gradient_norm = self._model.gradient_norm or 0.0
        batch, rows = batches[0]
        if len(batches) == 1 and not backend._ranks and (count := backend.label_count(batch)) != 0:
            self._batch, backend.step_label_count = batch, count
            loss: Any = backend.accumulate(batch, 1.0)
        else:
            weights = self._feed.weigh(batches)
            loss, rows = self._accumulate(step, weights), weights.rows
        if loss is None:
            backend.clear_gradients()
            return False
        self.loss = loss
        rate, clipped_from = self._update(step)
        self.rows_trained += rows
        if Deferred in (type(loss), type(clipped_from)) and self._hooks.has_loss_listeners():
            loss, clipped_from = float(loss), clipped_from and float(clipped_from)
        epoch = self._epoch_after_step()
        publish(
            events.StepEnded(
                step=step, epoch=epoch, loss=loss, learning_rate=rate, grad_norm=clipped_from
            )
        )
        return True

    def _update(self, step: int) -> tuple[float, Any]:
        """Clip and apply the gradients. Return the rate, and their norm if they were clipped."""
        backend, orders = self._backend, self._orders
        if orders.on_gradients:
            orders.on_gradients(backend._gradients_by_name())
        clipped_from = backend.clip(self._max_grad_norm) if self._max_grad_norm else None
        may_drop = orders.skips or self.guard is not None
        is_watched = may_drop or self._hooks.has_gradient_listeners()
        norm = self._norm_if_needed_now(is_watched) if clipped_from is None else clipped_from
        # The end of a step implies these two events, so the journal has them either way.
        if is_watched:
            self._publish(events.GradientsReady(step=step))
        rate = self._model.rate() * orders.lr_scale
        if orders.skips:
            self._drop_update()
        if orders.skips or (self.guard and self._is_rejected(self.guard, step, norm)):
            norm = self._model.gradient_norm  # a log has that of the last step which counted
            self._model.after_dropped_step()
        else:
            was_skipped = backend.apply() if orders.lr_scale == 1 else self._apply_scaled()
            if is_watched:
                self._publish(events.OptimizerStepped(step=step))
            if not was_skipped:
                self._model.after_step()
        backend.clear_gradients(keep=norm is None)
        self._model.gradient_norm = norm
        return rate, clipped_from

    def _accumulate(self, step: int, weights: Weights) -> Number | None:
        backend, ranks, batches = self._backend, self._backend._ranks, self.batches
        backend.step_label_count = weights.label_count
        terms = []
        for index, ((batch, size), share) in enumerate(zip(batches, weights.shares, strict=True)):
            if index:
                self._publish(events.SubstepEnded(step=step))
                # Ranks learn of each other's flags only once the step is over.
                if not ranks and self._hooks.is_cut_short():
                    return None
            if ranks:
                ranks.closes_step = index == len(batches) - 1
            self._batch, self.loss = batch if size else None, backend.accumulate(batch, share)
            terms.append((share, self.loss))
        return ranks.mean_loss(weighted_sum(terms)) if ranks else weighted_sum(terms)

    def _is_rejected(self, guard: Guard, step: int, norm: Number | None) -> bool:
        if norm is None or self._hooks.has_gradient_listeners():
            norm = self._backend.gradient_norm()
        return guard.rejects(step, float(self.loss), float(norm), self._drop_update)

    def _drop_update(self) -> None:
        self._put_buffers_back()
        self._backend.drop_update()

    def _apply_scaled(self) -> bool | None:
        with scaled_rates(self._model.optimizer.param_groups, self._orders.lr_scale):
            return self._backend.apply()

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
        done = min((progress.steps_in_epoch + 1) * self.accumulation, batch_count)
        return progress.epoch_index + done / batch_count

"""DDP: every rank has the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from orchestra.backends._protocol import BatchResult, Customization
from orchestra.backends._torch import device, fillers
from orchestra.backends._torch.averaging import AveragedBuckets
from orchestra.backends._torch.parallel import ParallelBackend
from orchestra.codec import Number, weighted_sum
from orchestra.core import TrainingArguments
from orchestra.errors import RankError


def _no_rows_of(weight: torch.Tensor) -> torch.Tensor:
    indices = torch.empty(1, 0, dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(
        indices, weight.new_empty(0, *weight.shape[1:]), weight.shape, check_invariants=False
    )


class ReplicatedBackend(ParallelBackend):
    """The ranks' gradients are averaged, so a batch's share is of one rank's part of the step."""

    _buckets: AveragedBuckets
    _cutter: Any = None
    _is_tallied = _averages_afterwards = _is_weightless = False

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        is_first = self._configured_as is None
        super().configure(args, custom)
        self.stepper.before_backward = self._before_backward
        self.stepper.runs_every_backward = True  # it may have collectives
        # A step of the user's own may have several backward passes, and has the loss only later.
        # Reentrant checkpointing hides parameters from the search for unused ones.
        is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
        self._averages_afterwards = bool(self.stepper.own_step or is_reentrant)
        if is_first:
            self._take_from_leader(self._model.parameters())
            self._take_buffers_from_leader()

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        super().begin_training(optimizer, seed, resuming=resuming)
        self._take_from_leader(self._foreign_parameters)
        self._trained: list[Any] = []

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        trained = [p for p in (*self._parameters, *self._foreign_parameters) if p.requires_grad]
        # A callback may freeze or thaw.
        if not self._trained or list(map(id, trained)) != list(map(id, self._trained)):
            self._lay_out(trained)
        if not self._needs_cutting():
            self._cutter = None
        elif self._cutter is None:
            from orchestra.backends._torch.cutting import Cutter  # it loads the compiler

            is_pretrained = self._signature.is_pretrained
            self._cutter = Cutter(
                self._model, self._mover.device, has_constant_floats=is_pretrained
            )
        self._buckets.forget()
        self._buckets.loss.zero_()
        for weight in self._sparse:  # also a rank without a batch needs a gradient to send
            weight.grad = _no_rows_of(weight)
        self._is_tallied = False
        self._losses: list[tuple[float, Number]] = []

    def accumulate(self, batch: Any, share: float) -> Number:
        if batch is None:
            return 0.0
        has_own_step = bool(self.stepper.own_step)
        if batch is self._filler and not share:  # it may be the very batch that it repeats
            outputs = self.outputs
            with (
                fillers.unnoticed(self._model),
                self._weightless(keeps_zeros=has_own_step),  # such a step may read its gradients
                fillers.ZeroLosses() if has_own_step else nullcontext(),
            ):
                super().accumulate(batch, share)
            self.outputs = outputs
            return 0.0
        with nullcontext() if share or has_own_step else self._weightless():
            self._losses.append((share, loss := super().accumulate(batch, share)))
        return loss

    def usual_step(self, model: Any, batch: Any) -> Any:
        with nullcontext() if self._share or self._is_weightless else self._weightless():
            return super().usual_step(model, batch)

    def evaluate_later(self, batch: Any, **wanted: bool) -> Callable[[], BatchResult]:
        with fillers.unnoticed(self._model) if batch is self._filler else nullcontext():
            return super().evaluate_later(batch, **wanted)

    @contextmanager
    def _weightless(self, *, keeps_zeros: bool = False) -> Iterator[None]:
        self._is_weightless = True
        try:
            with fillers.sifting_gradients(self._trained, keeps_zeros=keeps_zeros):
                yield
        finally:
            self._is_weightless = False

    def _backward(self, batch: Any, share: float) -> Number:
        if not self._cutter:
            return super()._backward(batch, share)
        vars(self.stepper)["loss"] = partial(self._cutter.run, self.stepper.loss)
        try:
            return super()._backward(batch, share)
        finally:
            del vars(self.stepper)["loss"]

    def _needs_cutting(self) -> bool:
        in_place = getattr(self._model, "_compiled_call_impl", None)  # by model.compile()
        is_compiled = self._runner is not self._model or in_place is not None
        return is_compiled and not (self._averages_afterwards or self._is_of_format_1)

    def _before_backward(self, weighted_loss: torch.Tensor) -> Any:
        if self._is_weightless:
            weighted_loss = fillers.times_zero(weighted_loss)
        if self._averages_afterwards:
            return weighted_loss
        if not self._is_weightless:
            self._buckets.loss.add_(weighted_loss.detach().sum())
        elif self.closes_step:  # rounded as in mean_loss
            self._buckets.loss.fill_(float(weighted_sum(self._losses)))
        if self.closes_step and self.stepper.is_in_last_backward:
            self._is_tallied = True
            self._buckets.expect(weighted_loss)
        return weighted_loss

    def mean_loss(self, own: Number) -> Number:
        if self.stepper.scaler:
            self._is_scaled = True
            self.stepper.scaled(self._buckets.loss)  # a rank without a batch has no scale yet
        if not self._is_tallied:
            self._buckets.loss.fill_(float(own))
        self._buckets.finish()
        for weight in self._sparse:
            with self.process_group.talking():
                dist.all_reduce(weight.grad.div_(self.process_group.size))
        self._take_buffers_from_leader()
        return device.read(self._buckets.loss.clone())

    def _lay_out(self, trained: list[Any]) -> None:
        shapes = self.process_group.from_each(lambda: [tuple(each.shape) for each in trained])
        if any(each != shapes[0] for each in shapes):
            raise RankError("The ranks train different parameters. Freeze the same ones on all.")
        self._take_from_leader(trained)
        modules = [m for m in self._model.modules() if getattr(m, "sparse", 0) is True]
        sparse = {id(each) for module in modules for each in module.parameters()}
        self._trained, self._sparse = trained, [each for each in trained if id(each) in sparse]
        dense = [each for each in trained if id(each) not in sparse]
        self._buckets = AveragedBuckets(
            dense, self._mover.device, self.process_group, marks_apart=self._is_of_format_1
        )

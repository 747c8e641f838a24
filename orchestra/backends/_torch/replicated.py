"""DDP: every rank has the whole model."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from orchestra.backends._protocol import BatchResult, Customization
from orchestra.backends._torch import device, fillers
from orchestra.backends._torch.parallel import ParallelBackend
from orchestra.codec import Number, weighted_sum
from orchestra.core import TrainingArguments


class _Gate(torch.nn.Module):
    """What DDP wraps. A loss that passes through it has its backward pass averaged over the ranks.

    So users' code gets the plain model, and a batch that does not pass is as under `no_sync`.
    """

    def __init__(self, model: torch.nn.Module, trained: list[torch.Tensor]) -> None:
        super().__init__()
        # The gradient of this one carries the loss, which so needs no collective of its own.
        self.tally = torch.nn.Parameter(torch.zeros(1, device=trained[0].device))
        # DDP tells by their modules which gradients are sparse.
        self.sparse = torch.nn.ModuleList(
            m for m in model.modules() if getattr(m, "sparse", 0) is True
        )
        self.trained = torch.nn.ParameterList(trained)

    def forward(self, loss: torch.Tensor | None, work: Callable[[], None] | None = None) -> Any:
        return work() if work else loss


def _no_rows_of(weight: torch.Tensor) -> torch.Tensor:
    indices = torch.empty(1, 0, dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(
        indices, weight.new_empty(0, *weight.shape[1:]), weight.shape, check_invariants=False
    )


class ReplicatedBackend(ParallelBackend):
    """The ranks' gradients are averaged, so a batch's share is of one rank's part of the step."""

    _gate: _Gate
    _ddp: Any = None
    _cutter: Any = None
    _is_averaged = _averages_afterwards = _is_weightless = False

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        is_first = self._configured_as is None
        super().configure(args, custom)
        self.stepper.before_backward = self._before_backward
        self.stepper.runs_every_backward = True  # it may have collectives
        # A step of the user's own may have several backward passes, and has the loss only later.
        # Reentrant checkpointing hides parameters from DDP's search.
        is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
        self._averages_afterwards = bool(self.stepper.own_step or is_reentrant)
        if is_first:
            self._take_from_leader(self._model.parameters())
            self._take_buffers_from_leader()

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        super().begin_training(optimizer, seed, resuming=resuming)
        self._take_from_leader(self._foreign_parameters)
        self._trained: list[int] = []

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        trained = [p for p in (*self._parameters, *self._foreign_parameters) if p.requires_grad]
        if list(map(id, trained)) != self._trained:  # a callback may freeze or thaw
            self._wrap(trained)
        self._gate.tally.grad = None
        # Now DDP counts it as used.
        torch.autograd.backward(self._gate.tally, torch.zeros_like(self._gate.tally))
        # DDP needs a sparse gradient also from a rank without a batch.
        for weight in self._gate.sparse.parameters():
            if weight.requires_grad:
                weight.grad = _no_rows_of(weight)
        self._is_averaged = False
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
            with fillers.sifting_gradients(self._gate.trained, keeps_zeros=keeps_zeros):
                yield
        finally:
            self._is_weightless = False

    def _backward(self, batch: Any, share: float) -> Number:
        if not self._is_compiled() or self._averages_afterwards or self._is_of_format_1:
            return super()._backward(batch, share)
        if self._cutter is None:
            from orchestra.backends._torch.cutting import Cutter  # it loads the compiler

            self._cutter = Cutter(self._model, has_constant_floats=self._signature.is_pretrained)
        vars(self.stepper)["loss"] = partial(self._cutter.run, self._ddp, self.stepper.loss)
        try:
            return super()._backward(batch, share)
        finally:
            del vars(self.stepper)["loss"]

    def _is_compiled(self) -> bool:
        in_place = getattr(self._model, "_compiled_call_impl", None)  # by model.compile()
        return self._runner is not self._model or in_place is not None

    def _before_backward(self, weighted_loss: torch.Tensor) -> Any:
        if self._is_weightless:
            weighted_loss = fillers.times_zero(weighted_loss)
        if self._averages_afterwards:
            return weighted_loss
        if not self._is_weightless:
            self._tallied().add_(weighted_loss.detach().sum())
        elif self.closes_step:  # rounded as in mean_loss
            self._tallied().fill_(float(weighted_sum(self._losses)))
        self._is_averaged = self.closes_step
        return self._ddp(weighted_loss) if self.closes_step else weighted_loss

    def mean_loss(self, own: Number) -> Number:
        self._is_scaled = self.stepper.scaler is not None
        if not self._is_averaged:  # by a pass that adds nothing
            self._tallied().fill_(float(own))
            nothing = self._gate.tally.sum() * 0
            with self.process_group.talking():
                self._ddp(self.stepper.scaled(nothing)).backward()
        self._take_buffers_from_leader()
        return device.read(self._tallied().clone())

    def _tallied(self) -> torch.Tensor:
        assert self._gate.tally.grad is not None
        return self._gate.tally.grad

    def _wrap(self, trained: list[Any]) -> None:
        if self._ddp is not None:
            self._ddp = None
            gc.collect()  # the old one's hooks go with it
        self._gate, self._trained = _Gate(self._model, trained), list(map(id, trained))
        # Looking for unused parameters also keeps DDP from rearranging its buckets after its first
        # step, which would change the order of the sums at each resume.
        with self.process_group.talking():
            self._ddp = DistributedDataParallel(self._gate, find_unused_parameters=True)

"""`InvariantBackend`: every rank has the whole model, and there may be only one rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from orchestra.backends._protocol import Customization
from orchestra.backends._torch import device, units
from orchestra.backends._torch.invariant import refusals, totals
from orchestra.backends._torch.invariant.buckets import OrderedBuckets
from orchestra.backends._torch.invariant.edges import with_edges
from orchestra.backends._torch.invariant.exchange import Exchange
from orchestra.backends._torch.invariant.running_statistics import RunningStatistics
from orchestra.backends._torch.parallel import ParallelBackend
from orchestra.codec import Number, is_sharded
from orchestra.codec.unusual_tensors import is_ordinary
from orchestra.core import TrainingArguments, batches_a_step
from orchestra.distributed import ProcessGroup
from orchestra.support import logger

_ALIGNMENT = 64
"""That of a tensor which torch allocates, as FSDP's gathered parameters are."""


class InvariantBackend(ParallelBackend):
    """The batches' gradients are added, so a batch's share is of the whole step."""

    is_invariant = True
    _sum: Any

    def __init__(self, model: torch.nn.Module, process_group: ProcessGroup) -> None:
        refusals.check_is_whole(model)
        super().__init__(model, process_group)
        self._exchange = Exchange(process_group)
        self._trained: list[Any] = []

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        refusals.check_model(self._given, args)
        is_first = self._configured_as is None
        super().configure(args, custom)
        self.stepper.before_backward = self._before_backward
        _align(self._model)
        if is_first:
            refusals.check_ranks_are_alike(self.process_group, self._mover.device)
            self._take_model_from_leader()
            self._use_threads(self.process_group.from_leader(_threads_asked_for))

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        super().begin_training(optimizer, seed, resuming=resuming)
        self._take_from_leader(self._foreign_parameters)
        self._trained, self._sum = [], None

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"threads": torch.get_num_threads()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._use_threads(snapshot["threads"])

    def filler(self, latest: Any, dealt: int) -> Any:
        return None  # the model has no collectives that would wait for this rank

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        trained = [p for p in (*self._parameters, *self._foreign_parameters) if p.requires_grad]
        if not self._sum or list(map(id, trained)) != list(map(id, self._trained)):
            self._trained, self._sum = trained, self._ordered_sum(trained)  # it may have thawed
            self._units = units.units_of(self._model)
        self._sum.begin_step()
        self._statistics = RunningStatistics(self._model, self._exchange)
        self._batch_count, self._number = batches_a_step(self._args), self.process_group.rank
        self._tally = torch.zeros(
            self._batch_count + len(trained), dtype=torch.float64, device=self._mover.device
        )
        """The batches' weighted losses, and then how many ranks have used each parameter."""

    def accumulate(self, batch: Any, share: float) -> Number:
        is_filler = self.closes_step and batch is self._filler and not share
        self._counts, has_own_step, outputs = bool(share), bool(self.stepper.own_step), self.outputs
        with (
            self._statistics.round(counts=not is_filler),
            self._sum.round(counts=self._counts, is_last=self.closes_step),
            with_edges(self._units),
            self._without_collectives(),
        ):
            loss = 0.0 if batch is None else super().accumulate(batch, share)
        if share and has_own_step:
            self._tally[self._number] = share * float(loss)
        self._number += self.process_group.size
        self.outputs = outputs if is_filler else self.outputs
        return loss if share else 0.0

    def mean_loss(self, own: Number) -> Number:
        self._statistics.end_step()
        if self.stepper.scaler:
            self._is_scaled = True
            self.stepper.scaled(self._tally[:0])  # a rank without a batch has no scale yet
        losses, uses = self._tally[: self._batch_count], self._tally[self._batch_count :]
        is_used = [index in self._sum.used for index in range(len(self._trained))]
        uses.copy_(torch.tensor(is_used), non_blocking=True)
        self._exchange.exact_sum(self._tally)
        if not all(is_used):  # only then does this wait for the device
            for parameter, count in zip(self._trained, uses.tolist(), strict=True):
                parameter.grad = parameter.grad if count else None
        return device.read(losses.clone().sum())

    def gradient_norm(self) -> Number:
        return device.read(self._norm())

    def clip(self, max_norm: float) -> Number:
        norm, self._max_norm = self._norm(), max_norm
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        if not (factor.is_cpu and factor == 1):
            for gradient in self._gradients():
                totals.local(gradient).mul_(factor.to(gradient.device))
        return device.read(norm)

    def apply_keeps_gradients(self) -> bool:
        return False  # their norm takes every rank, so it cannot wait for one rank's log

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        with super().evaluating(seed), with_edges(units.units_of(self._model)):
            yield

    def _trained_weights(self) -> dict[str, Any]:
        """Only their checksums, which a run on shards can have too."""
        return self._checksums(None)

    def _checksums(self, exchange: Exchange | None) -> dict[str, Any]:
        weights = super()._trained_weights()
        tensors = [
            each
            for _, each in sorted(weights.items())
            if isinstance(each, torch.Tensor) and is_ordinary(totals.local(each))
        ]
        return {"checksums": totals.checksums(tensors, exchange)} if tensors else {}

    def _ordered_sum(self, trained: list[Any]) -> Any:
        return OrderedBuckets(trained, self._exchange)

    def _take_model_from_leader(self) -> None:
        self._take_from_leader(self._model.parameters())
        self._take_buffers_from_leader()

    def _before_backward(self, weighted_loss: torch.Tensor) -> torch.Tensor:
        if self._counts and self.stepper.is_in_last_backward and not self.stepper.own_step:
            self._tally[self._number].add_(weighted_loss.detach().sum())
            self._sum.expect(weighted_loss)
        return weighted_loss

    def _norm(self) -> torch.Tensor:
        self._unscale()
        return totals.norm(self._gradients(), self._exchange)

    @contextmanager
    def _without_collectives(self) -> Iterator[None]:
        collectives = self._collectives_so_far()
        yield
        if self._collectives_so_far() != collectives:
            raise refusals.refusal(
                "the model or its loss calls a collective, whose result depends on how many "
                "ranks there are. Compute each batch's loss from that batch alone."
            )

    def _collectives_so_far(self) -> int:
        """Those of the default group, which Orchestra leaves alone during a pass."""
        world: Any = dist.group.WORLD if self.process_group.size > 1 else None
        return int(world._get_sequence_number_for_group()) if world else 0

    def _use_threads(self, count: int) -> None:
        """Sums on a CPU round by the number of threads."""
        is_cpu = self._mover.is_cpu
        if count != torch.get_num_threads():
            if is_cpu:
                logger.info(
                    f"rank_invariant runs torch on {count} thread{'s' * (count > 1)}. A run takes "
                    "that number from OMP_NUM_THREADS as it begins, or else 1, and keeps it."
                )
            torch.set_num_threads(count)
        if count > 1 or not is_cpu:  # the order in which threads add to one place is by chance
            device.use_deterministic_kernels()


def _align(model: torch.nn.Module) -> None:
    """A CPU's products round by their operands' addresses, and a file's weights lie anywhere."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_plain = is_ordinary(tensor) and not is_sharded(tensor)
        if is_plain and tensor.is_cpu and tensor.data_ptr() % _ALIGNMENT:
            tensor.data = tensor.data.clone()


def _threads_asked_for() -> int:
    """Without the variable, torchrun gives several ranks one thread, and a single rank all."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(text)) if text.isdecimal() else 1

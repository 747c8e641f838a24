"""What the backends of several ranks have in common."""

import pickle
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from orchestra.backends._protocol import Customization
from orchestra.backends._torch import fillers
from orchestra.backends._torch.backend import TorchBackend
from orchestra.codec import Number
from orchestra.codec.arrays import is_unmaterialized
from orchestra.core import TrainingArguments, batches_a_step
from orchestra.distributed import ProcessGroup

_BROADCAST_BYTES = 1 << 25


class ParallelBackend(TorchBackend):
    closes_step = True
    _filler: Any = None
    _is_of_format_1 = False
    """Whether the run began in that format, and so keeps its roundings."""

    def __init__(self, model: torch.nn.Module, process_group: ProcessGroup) -> None:
        if any(map(is_unmaterialized, model.parameters())):
            raise ValueError(
                "The ranks cannot share parameters that have no shape yet. Call the model once, on "
                "any batch, before you give it to the Trainer."
            )
        super().__init__(model)
        self.process_group = process_group
        self._ranks = self

    @property
    def counts_labels(self) -> bool:
        return self.stepper.counts_labels

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        self._args = args
        super().configure(args, custom)

    def _backward(self, batch: Any, share: float) -> Number:
        """A step of the user's own may divide its loss by the accumulation."""
        if not (self.is_invariant or self.stepper.own_step):
            return super()._backward(batch, share)
        args, ranks = self._args, 1 if self.is_invariant else self.process_group.size
        count, own = batches_a_step(args), args.gradient_accumulation_steps
        args.gradient_accumulation_steps = count / ranks if count % ranks else count // ranks  # type: ignore[assignment]
        try:
            return super()._backward(batch, share)
        finally:
            args.gradient_accumulation_steps = own

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | ({"format_1": True} if self._is_of_format_1 else {})

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._is_of_format_1 = snapshot.get("format_1", "dynamic" not in snapshot)

    def filler(self, latest: Any, dealt: int) -> Any:
        """Return what this rank runs if the *dealt* batches leave it one short. All ranks call it.

        A copy of rank 0's *latest* batch brings no foreign rows into statistics that ranks share.
        """
        sent = self.process_group.from_leader(lambda: self._to_send(latest, dealt))
        self._filler = None
        if self.process_group.rank >= dealt % self.process_group.size:
            batch = latest if sent is None else pickle.loads(sent)
            self._filler = None if batch is None else self.prepare(batch)
        return self._filler

    def _to_send(self, batch: Any, dealt: int) -> bytes | None:
        """None has each rank repeat its own batch, if it has one."""
        with suppress(Exception):  # a class that pickle cannot handle may raise anything
            pickle.loads(data := fillers.pickled(batch))
            return data
        return None

    @abstractmethod
    def mean_loss(self, own: Number) -> Number:
        """It also makes the buffers alike, so that hooks and saves see one model on every rank."""

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        with super().evaluating(seed):
            yield
        self._take_buffers_from_leader()

    def place(self, shape: list[int], read_rows: Callable[[int, int], Any]) -> Any:
        return read_rows(0, shape[0])

    def unsharded(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _take_buffers_from_leader(self) -> None:
        """One that is not persistent is a cache of this rank's own, of any size."""
        self._take_from_leader(
            buffer
            for module in self._model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        )

    def _take_from_leader(self, tensors: Iterable[torch.Tensor]) -> None:
        """Small tensors travel together."""
        waiting: dict[Any, list[torch.Tensor]] = defaultdict(list)
        sizes: dict[Any, int] = defaultdict(int)
        for tensor in tensors if self.process_group.size > 1 else ():
            kind = tensor.device, tensor.dtype
            waiting[kind].append(tensor)
            sizes[kind] += tensor.nbytes
            if sizes[kind] >= _BROADCAST_BYTES:
                self._broadcast(waiting.pop(kind))
                del sizes[kind]
        for group in waiting.values():
            self._broadcast(group)

    @torch.no_grad()
    def _broadcast(self, tensors: list[torch.Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        with self.process_group.talking():
            dist.broadcast(flat.view(torch.uint8), 0)
        for tensor, values in zip(
            tensors, torch.split(flat, [each.numel() for each in tensors]), strict=True
        ):
            # An expanded one is a constant.
            if not self.process_group.leads and 0 not in tensor.stride():
                tensor.data.copy_(values.view(tensor.shape))

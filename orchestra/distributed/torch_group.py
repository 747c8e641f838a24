"""The ranks of a torch job, and the few words that they exchange besides gradients."""

import pickle
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from orchestra.core import TrainingArguments
from orchestra.distributed import _parting, _rendezvous
from orchestra.distributed._process_group import ProcessGroup
from orchestra.errors import RankError
from orchestra.support import launcher, speak_as

T = TypeVar("T")

_joined: list["TorchProcessGroup"] = []


def join(args: TrainingArguments) -> "TorchProcessGroup":
    """Return the ranks. The script may have made torch's default group, or left that to us."""
    if _joined and _joined[0].world is dist.group.WORLD:
        return _joined[0]
    timeout, device = timedelta(seconds=args.ddp_timeout), args.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if makes_world := not dist.is_initialized():
        backend = args.ddp_backend or ("nccl" if device.type == "cuda" else "gloo")
        _rendezvous.init_process_group(backend, timeout)
    # Decisions travel between CPUs, so that they never wait for a GPU's queue.
    decisions, saves = (dist.new_group(backend="gloo", timeout=timeout) for _ in range(2))
    _joined[:] = [TorchProcessGroup(decisions, timeout, TorchProcessGroup(saves, timeout))]
    _parting.at_exit(_joined[0].close, ends_world=makes_world)
    speak_as(_joined[0].rank)
    return _joined[0]


class _Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class TorchProcessGroup(ProcessGroup):
    def __init__(
        self, group: Any, timeout: timedelta, saves: "TorchProcessGroup | None" = None
    ) -> None:
        self.rank, self.size, self.local_rank = (
            dist.get_rank(),
            dist.get_world_size(),
            launcher.local_rank(),
        )
        self.world = dist.group.WORLD
        self._group, self._timeout = group, timeout
        self._tensors: Any = None
        self._saves = saves
        self._calls: Counter[str] = Counter()

    def from_leader(self, work: Callable[[], T]) -> T:
        own, sent = self._try(work) if self.leads else (_Outcome(), None)
        received = [sent]
        with self.talking():
            dist.broadcast_object_list(received, 0, self._group)
        result: T = self._value_of(own if self.leads else received[0])
        return result

    def from_each(self, work: Callable[[], T]) -> list[T]:
        own, sent = self._try(work)
        received: list[Any] = [None] * self.size
        with self.talking():
            dist.all_gather_object(received, sent, self._group)
        self._value_of(own)
        return list(map(self._value_of, received))

    def to_leader(self, work: Callable[[], T], then: Callable[[list[T]], None]) -> None:
        own, sent = self._try(work)
        received: list[Any] = [None] * self.size
        with self.talking():
            dist.gather_object(sent, received if self.leads else None, 0, self._group)
        self.from_leader(lambda: then(list(map(self._value_of, [own, *received[1:]]))))

    def after_leader(self, name: str, work: Callable[[], None]) -> None:
        self._calls[name] += 1
        store, key = _get_default_store(), f"orchestra/{name}/{self._calls[name]}"
        if not self.leads:
            with self.talking():
                has_failed = store.get(key) != b"done"
            if has_failed:
                raise RankError(f"Rank 0 has failed at {name}. Look for its own error.")
            return
        outcome = "failed"
        try:
            work()
            outcome = "done"
        finally:
            store.set(key, outcome)

    def maxima(self, numbers: Sequence[int]) -> list[int]:
        return list(self._of_all(np.array(numbers, np.int64)).max(0).tolist())

    def sums(self, numbers: Sequence[float]) -> list[float]:
        return list(self._of_all(np.array(numbers, np.float64)).sum(0).tolist())

    def for_saves(self) -> ProcessGroup:
        return self._saves or self

    def for_tensors(self) -> Any:
        self._tensors = self._tensors or dist.new_group(timeout=self._timeout)
        return self._tensors

    def close(self) -> None:
        """A group's threads end only once nothing refers to it."""
        if self._saves:
            self._saves.close()
        if self.world is dist.group.WORLD:  # or the script has destroyed all groups
            dist.destroy_process_group(self._group)
        self._group = self.world = None

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
                raise
            raise RankError(
                f"Rank {self.rank} has lost the others: one has failed or ended, or has not come "
                "within ddp_timeout. Look for its own error. Every rank has to call train(), "
                "evaluate() and predict() alike."
            ) from error

    def _of_all(self, numbers: Any) -> Any:
        """Each rank tells each other at once. Gloo's all-reduce would go twice round a ring."""
        sent = numbers[None].repeat(self.size, 0)
        received = np.empty_like(sent)
        with self.talking():
            dist.all_to_all_single(
                torch.from_numpy(received), torch.from_numpy(sent), group=self._group
            )
        return received

    def _try(self, work: Callable[[], Any]) -> tuple[_Outcome, _Outcome]:
        """Return the outcome, and its form for the other ranks."""
        try:
            outcome = _Outcome(work())
        except Exception as error:
            return _Outcome(error=error), _Outcome(error=self._portable(error))
        return outcome, outcome

    def _portable(self, error: Exception) -> BaseException:
        copy: BaseException = RankError("".join(traceback.format_exception_only(error)).strip())
        with suppress(Exception):
            copy = pickle.loads(pickle.dumps(error))
        copy.add_note(f"This happened on rank {self.rank}.")
        return copy

    @staticmethod
    def _value_of(outcome: Any) -> Any:
        if outcome.error:
            raise outcome.error
        return outcome.value

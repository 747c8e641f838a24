"""The ranks of a run. As it stands this is one process, for which all of it is trivial."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from orchestra.rng import rng_keys

T = TypeVar("T")


class ProcessGroup:
    """But for `after_leader`, every rank has to make the same calls, in the same order."""

    rank = 0
    local_rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which journals, prints and commits."""
        return self.rank == 0

    def own_seed(self, seed: int, *place: int | str) -> int:
        """Return a seed for that place in the run which is this rank's own."""
        return rng_keys.derive_int(
            seed, *place, *(("rank", self.rank) if self.rank else ()), bits=32
        )

    def from_leader(self, work: Callable[[], T]) -> T:
        """Have rank 0 do the *work*. All get its result, or its error."""
        return work()

    def from_each(self, work: Callable[[], T]) -> list[T]:
        """Have every rank do the *work*. All get every result, or raise if any rank did."""
        return [work()]

    def to_leader(self, work: Callable[[], T], then: Callable[[list[T]], None]) -> None:
        """As `from_each`, but only rank 0 gets the results, and passes them to *then*."""
        then([work()])

    def after_leader(self, name: str, work: Callable[[], None]) -> None:
        """Have rank 0 do the *work*. The others wait for it, but may also leave this call out."""
        work()

    def maxima(self, numbers: Sequence[int]) -> list[int]:
        return list(numbers)

    def sums(self, numbers: Sequence[float]) -> list[float]:
        return list(numbers)

    def for_saves(self) -> "ProcessGroup":
        """Return the same ranks on a line of their own, which a background thread may use."""
        return self

    def for_tensors(self) -> Any:
        """Return a group of torch's, on the devices' backend, which users' code does not have."""
        return None

    def talking(self) -> AbstractContextManager[None]:
        """For the block, a failed collective is a `RankError`."""
        return nullcontext()

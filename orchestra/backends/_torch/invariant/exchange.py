"""The collectives of a rank-invariant step. None of them rounds, and NCCL has them all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orchestra.distributed import ProcessGroup


class Exchange:
    """In one process it sends nothing, and adds in the same way."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.rank, self.size = process_group.rank, process_group.size
        self.group: Any = process_group.for_tensors()
        self._ranks, self._talking = process_group, process_group.talking

    def add_in_order(
        self, total: torch.Tensor, sent: torch.Tensor, received: torch.Tensor
    ) -> Callable[[], None]:
        """Start to send each rank its slice. Return what adds this rank's slices to *total*.

        A total starts as +0, and so is never -0. That makes adding zeros the same as no addition.
        """
        arrived = self._start(dist.all_to_all_single, sent, received)

        def add() -> None:
            for piece in arrived().view(self.size, -1):
                total.add_(piece)

        return add

    def gather(self, own: torch.Tensor, gathered: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start to gather the ranks' vectors. Return what waits for them, end to end."""
        return self._start(_all_gather, own, gathered)

    def exact_sum(self, numbers: torch.Tensor) -> torch.Tensor:
        """They are whole numbers below 2 ** 53, or each is zero on all ranks but one."""
        return self._reduced(numbers, dist.ReduceOp.SUM, self._ranks.sums)

    def maximum(self, numbers: torch.Tensor) -> torch.Tensor:
        return self._reduced(numbers, dist.ReduceOp.MAX, self._ranks.maxima)

    def _reduced(
        self, numbers: torch.Tensor, operation: Any, between_cpus: Callable[[Any], Any]
    ) -> torch.Tensor:
        if self.size == 1:
            return numbers
        if numbers.is_cpu:  # one exchange is quicker than gloo's ring
            reduced = between_cpus(numbers.view(-1).tolist())
            return numbers.copy_(torch.tensor(reduced, dtype=torch.float64).view(numbers.shape))
        with self._talking():
            dist.all_reduce(numbers, operation, self.group)
        return numbers

    def _start(
        self, collective: Callable[..., Any], given: torch.Tensor, into: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        if self.size == 1:
            return lambda: given
        work = collective(
            into.view(torch.uint8), given.view(torch.uint8), group=self.group, async_op=True
        )

        def wait() -> torch.Tensor:
            with self._talking():
                work.wait()
            return into

        return wait


def _all_gather(gathered: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
    """torch 2.13 has renamed it."""
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return gather(gathered, own, **options)

"""Has a compiled model's graph cut where DDP's buckets end.

In one piece it gives no gradient to average until its whole backward pass is over. The compiler
cuts only what it meets inside the `forward` of a `DistributedDataParallel`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed

from orchestra.backends._torch import fillers
from orchestra.support import logger


class _Caller(torch.nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1, device=device))  # DDP wants one

    def forward(self, work: Callable[[], None]) -> None:
        work()


class Cutter:
    """Every rank has to make one at the same point."""

    def __init__(
        self, model: torch.nn.Module, device: torch.device, *, has_constant_floats: bool
    ) -> None:
        self._ddp = torch.nn.parallel.DistributedDataParallel(_Caller(device))
        self._model, self._is_first = model, True
        # torch cannot cut through a float that it has made dynamic, and then needs as a constant.
        self._settings = {"specialize_float": True} if has_constant_floats else {}

    def run(self, forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Return what *forward* does."""
        results = []  # past DDP, which would copy the tensors among them
        # Nearly all compiling is in the first pass, and a copy of the buffers would slow others.
        put_back = fillers.hold(self._model) if self._is_first else lambda: None
        self._is_first = False
        try:
            with self._ddp.no_sync(), config.patch(self._settings):
                self._ddp(lambda: results.append(forward(*args, **keywords)))
            return results.pop()
        except BackendCompilerFailed as error:
            cause = str(error.inner_exception).partition("\n")[0]
        put_back()
        whole = forward(*args, **keywords)  # later passes find this in the compiler's cache
        logger.warning(
            f"torch cannot cut the compiled model for DDP ({cause:.200}), so its gradients are "
            "averaged only after the backward pass. To overlap the two, compile each block instead."
        )
        return whole

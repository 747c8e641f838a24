"""Has a compiled model's graph cut where DDP's buckets end.

In one piece it gives no gradient to average until its whole backward pass is over. The compiler
cuts only what it meets inside DDP's `forward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed

from orchestra.backends._torch import fillers
from orchestra.support import logger


class Cutter:
    def __init__(self, model: torch.nn.Module, *, has_constant_floats: bool) -> None:
        self._model, self._is_first = model, True
        # torch cannot cut through a float that it has made dynamic, and then needs as a constant.
        self._settings = {"specialize_float": True} if has_constant_floats else {}

    def run(self, ddp: Any, forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Return what *forward* does. *ddp* calls the function that it is given as `work`."""
        results = []  # past DDP, which would copy the tensors among them
        # Nearly all compiling is in the first pass, and a copy of the buffers would slow others.
        put_back = fillers.hold(self._model) if self._is_first else lambda: None
        self._is_first = False
        try:
            with ddp.no_sync(), config.patch(self._settings):
                ddp(None, work=lambda: results.append(forward(*args, **keywords)))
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

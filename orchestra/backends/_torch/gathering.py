"""The dtype in which FSDP gathers each unit.

Under autocast a float32 gather sends twice the bytes, and every rank keeps a whole bfloat16 copy of
the weights for the backward pass.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from orchestra.codec import is_sharded
from orchestra.support import logger

_TAKE_FLOATS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)
_WORK_IN_BFLOAT16 = (*_TAKE_FLOATS, nn.Embedding, nn.MultiheadAttention)


class Gathering:
    def __init__(self, model: nn.Module, *, is_pretrained: bool) -> None:
        self._model, self._is_pretrained = model, is_pretrained
        # Inputs are cast layer by layer instead, so that labels and masks keep their precision.
        self._policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._casts: list[Any] = []
        self._is_in_use = self._has_run = False

    def policy_for(self, unit: nn.Module) -> MixedPrecisionPolicy:
        """Call it once the units inside this one are sharded."""
        owned = [
            (module, parameter)
            for module in unit.modules()
            for parameter in module.parameters(recurse=False)
            if not is_sharded(parameter)
        ]
        if not (owned and all(self._may_be_rounded(*each) for each in owned)):
            return MixedPrecisionPolicy()
        if not self._is_in_use:
            self._is_in_use = True
            self._first_run = self._model.register_forward_pre_hook(self._note_run)
        return self._policy

    def choose(self, *, bfloat16: bool) -> None:
        """FSDP reads the policy at the model's first call, so a resume comes in time to choose."""
        dtype = torch.bfloat16 if bfloat16 else None
        if not self._is_in_use or dtype == self._policy.param_dtype:
            return
        if self._has_run:
            logger.warning(
                f"FSDP goes on gathering in {'float32' if bfloat16 else 'bfloat16'}, since the "
                "model has been called already. Set bf16, and resume, before any evaluation."
            )
            return
        object.__setattr__(self._policy, "param_dtype", dtype)
        for cast in self._casts:
            cast.remove()
        layers = [each for each in self._model.modules() if _kind_of(each) in _TAKE_FLOATS]
        self._casts = [each.register_forward_pre_hook(_like_weight) for each in layers if bfloat16]

    def _note_run(self, *_: object) -> None:
        self._has_run = True
        self._first_run.remove()

    def _may_be_rounded(self, owner: nn.Module, parameter: torch.Tensor) -> bool:
        """Transformers' own layers are written for bfloat16. Nothing is known of a user's."""
        if parameter.dtype != torch.float32 or hasattr(owner, "running_mean"):
            return False
        return self._is_pretrained or isinstance(owner, _WORK_IN_BFLOAT16)


def _kind_of(module: nn.Module) -> type:
    """FSDP gives a unit a subclass of its own."""
    return next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))


def _like_weight(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Autocast does not reach a hook's own call of the model, nor the norms on a CPU."""
    if not inputs or layer.weight is None or not layer.weight.is_floating_point():
        return None
    return inputs[0].to(layer.weight.dtype), *inputs[1:]

"""The units into which FSDP splits a model."""

from collections import Counter
from typing import Any

import torch

from orchestra.backends._torch import pretrained


def units_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the units that are gathered one at a time, each after those inside it, and the model.

    They are the blocks that Transformers names, or else the members of the outermost lists.
    """
    named = getattr(pretrained.unwrapped(model), "_no_split_modules", None)
    layers = [m for m in model.modules() if type(m).__name__ in named] if named else _members(model)
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def is_self_contained(layer: torch.nn.Module) -> bool:
        own = Counter(id(p) for _, p in layer.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[key] == count for key, count in own.items())

    inner = [each for each in reversed(layers) if each is not model and is_self_contained(each)]
    return [*inner, model]


def _members(module: torch.nn.Module) -> list[torch.nn.Module]:
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    return [
        member
        for child in module.children()
        for member in ([child] if is_list and not _is_container(child) else _members(child))
    ]


def _is_container(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)


def without_view(module: Any, inputs: Any, output: Any) -> Any:
    """An operation in place on a view would drop the hook by which FSDP gathers for backward."""
    is_view = isinstance(output, torch.Tensor) and output._base is not None
    return output.clone() if is_view else None

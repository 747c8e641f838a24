"""The optimiser that `args.optim` names."""

from functools import partial
from typing import Any

import torch

from orchestra.backends._protocol import is_decayed, optimizer_settings
from orchestra.core import TrainingArguments

_KINDS: dict[str, Any] = {
    "adamw_torch": torch.optim.AdamW,
    "adamw_torch_fused": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


def default_optimizer(model: torch.nn.Module, args: TrainingArguments) -> Any:
    in_norms = {
        id(parameter)
        for module in model.modules()
        if "Norm" in type(module).__name__
        for parameter in module.parameters(recurse=False)
    }
    decayed: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    # Frozen parameters too: they cost nothing, and a callback may thaw them. Quantised ones cannot
    # be thawed, and Adagrad would keep a copy of each.
    for name, parameter in model.named_parameters():
        may_thaw = parameter.is_floating_point() and args.optim != "adagrad"
        if parameter.requires_grad or may_thaw:
            gets_decay = is_decayed(name) and id(parameter) not in in_norms
            (decayed if gets_decay else others).append(parameter)
    groups = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    return _KINDS[args.optim](groups, **optimizer_settings(args))

"""State that an optimiser keeps on the CPU, which torch loads onto its parameter's device."""

from collections.abc import Iterable
from typing import Any

from orchestra.codec import is_tensor


def offloaded_state(optimizer: Any) -> dict[str, Any]:
    """Return what a save needs to know of it: nothing, if there is none."""
    found = [
        [number, name]
        for number, parameter in enumerate(_parameters_of(optimizer))
        if is_tensor(parameter) and not parameter.is_cpu
        for name, value in getattr(optimizer, "state", {}).get(parameter, {}).items()
        if is_tensor(value) and value.is_cpu and name != "step"  # torch places that itself
    ]
    return {"offloaded": found} if found else {}


def offload_again(optimizer: Any, offloaded: Iterable[list[Any]]) -> None:
    parameters = _parameters_of(optimizer)
    for number, name in offloaded:
        state = optimizer.state[parameters[number]]
        if is_tensor(state.get(name)):
            state[name] = state[name].cpu()


def _parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group.get("params", ())]

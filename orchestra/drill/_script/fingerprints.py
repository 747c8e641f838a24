"""Reads what goes into a step, without changing any of it."""

import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from orchestra.callbacks import HOOK_NAMES, TrainerCallback
from orchestra.callbacks.callback_states import CONTROL_NAME
from orchestra.codec import JSON_SCALARS, is_tensor
from orchestra.codec.arrays import fingerprint
from orchestra.drill._records import Inputs
from orchestra.lifecycle import LiveRun
from orchestra.rng import global_rng

# An attribute may hold a whole dataset, and is read at every step.
_ITEMS_READ = 16
_DEPTH_READ = 3
_BYTES_READ = 1 << 20


def inputs_of(run: LiveRun, step: int, batches: list[Any]) -> Inputs:
    return Inputs(
        step=step,
        batch=fingerprint(batches),
        random={name: fingerprint(state) for name, state in global_rng.capture().items()},
        weights=weights_of(run),
        exported=dict(_exported(run)),
        attributes={
            f"{name}.{attribute}": value
            for name, callback in _users_callbacks(run)
            for attribute, value in variables_of(callback).items()
        },
    )


def weights_of(run: LiveRun) -> str:
    return fingerprint(run._weights())


def variables_of(callback: object) -> dict[str, str]:
    """Return the fingerprints of its attributes, and of the globals that its methods name."""
    variables = {**getattr(callback, "__dict__", {}), **dict(_globals_of(callback))}
    package = _package_of(callback)
    return {name: fingerprint(_glance(v, _DEPTH_READ, package)) for name, v in variables.items()}


def hooks_of(run: LiveRun) -> dict[str, list[str]]:
    return {
        name: [hook for hook in HOOK_NAMES if _overrides(callback, hook)]
        for name, callback in _users_callbacks(run)
    }


def _exported(run: LiveRun) -> Iterator[tuple[str, str]]:
    for name, entries in run._callbacks.export().states.items():
        if name == CONTROL_NAME:
            continue
        for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            has_own_format = not entry.keys() <= {"args", "attributes"}
            fields = (
                entry if has_own_format else entry.get("args", {}) | entry.get("attributes", {})
            )
            for field, value in fields.items():
                yield f"{_numbered(name, index)}.{field}", fingerprint(value)


def _users_callbacks(run: LiveRun) -> Iterator[tuple[str, object]]:
    of_data = [
        each
        for plan in run._driver.data_plans()
        for stage in plan.walk()
        for each in stage.callbacks()
    ]
    seen: Counter[str] = Counter()
    for callback in {id(each): each for each in [*run._callbacks.exportables(), *of_data]}.values():
        cls = type(callback)
        if not cls.__module__.startswith("orchestra."):
            yield _numbered(cls.__name__, seen[cls.__name__]), callback
            seen[cls.__name__] += 1


def _globals_of(callback: object) -> Iterator[tuple[str, Any]]:
    for method in vars(type(callback)).values():
        if isinstance(method, FunctionType):
            for name in method.__globals__.keys() & method.__code__.co_names:
                if not isinstance(value := method.__globals__[name], ModuleType | type):
                    yield f"{name} (a global)", value


def _package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _numbered(name: str, index: int) -> str:
    return f"{name}#{index + 1}" if index else name


def _overrides(callback: object, hook: str) -> bool:
    return getattr(type(callback), hook, None) not in (None, getattr(TrainerCallback, hook))


def _glance(value: Any, depth: int, package: str) -> Any:
    """Return as much of *value* as is cheap to read, looking into the objects of *package*."""
    if type(value) in JSON_SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return value if getattr(value, "nbytes", 0) <= _BYTES_READ else None
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if type(value) is random.Random:
        return hash(value.getstate()[1])
    if isinstance(value, set | frozenset):
        return len(value)
    if _package_of(value) in (package, "__main__") and not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", None)
    if isinstance(value, list | tuple | deque | dict) and depth:
        items = reversed(value.values() if isinstance(value, Mapping) else value)
        glances = (_glance(item, depth - 1, package) for item in islice(items, _ITEMS_READ))
        return [len(value), *glances]
    return None

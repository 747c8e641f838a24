"""Reads what goes into a step, without changing any of it."""

import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from orchestra.callbacks._base import HOOK_NAMES, TrainerCallback
from orchestra.callbacks._states import CONTROL_NAME
from orchestra.core import _generators
from orchestra.core._arrays import fingerprint
from orchestra.core._plain import JSON_SCALARS, is_tensor
from orchestra.drill._records import Inputs
from orchestra.training._job import Job

# An attribute may hold a whole dataset, and is read at every step.
_ITEMS_READ = 16
_DEPTH_READ = 3
_BYTES_READ = 1 << 20


def inputs_of(job: Job, step: int, batches: list[Any]) -> Inputs:
    return Inputs(
        step=step,
        batch=fingerprint(batches),
        random={name: fingerprint(state) for name, state in _generators.capture().items()},
        weights=weights_of(job),
        exported=dict(_exported(job)),
        attributes={
            f"{name}.{attribute}": fingerprint(_glance(value, _DEPTH_READ))
            for name, callback in _users_callbacks(job)
            for attribute, value in getattr(callback, "__dict__", {}).items()
        },
    )


def weights_of(job: Job) -> str:
    return fingerprint(job.bench.backend.weights())


def hooks_of(job: Job) -> dict[str, list[str]]:
    return {
        name: [hook for hook in HOOK_NAMES if _overrides(callback, hook)]
        for name, callback in _users_callbacks(job)
    }


def _exported(job: Job) -> Iterator[tuple[str, str]]:
    for name, entries in job.export_callbacks().states.items():
        if name == CONTROL_NAME:
            continue
        for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            has_own_format = not entry.keys() <= {"args", "attributes"}
            fields = (
                entry if has_own_format else entry.get("args", {}) | entry.get("attributes", {})
            )
            for field, value in fields.items():
                yield f"{_numbered(name, index)}.{field}", fingerprint(value)


def _users_callbacks(job: Job) -> Iterator[tuple[str, object]]:
    of_data = [each for stage in job.feed.executor.plan.walk() for each in stage.callbacks()]
    seen: Counter[str] = Counter()
    for callback in {id(each): each for each in [*job.bench.exportables(), *of_data]}.values():
        cls = type(callback)
        if not cls.__module__.startswith("orchestra."):
            yield _numbered(cls.__name__, seen[cls.__name__]), callback
            seen[cls.__name__] += 1


def _numbered(name: str, index: int) -> str:
    return f"{name}#{index + 1}" if index else name


def _overrides(callback: object, hook: str) -> bool:
    return getattr(type(callback), hook, None) not in (None, getattr(TrainerCallback, hook))


def _glance(value: Any, depth: int) -> Any:
    """Return as much of *value* as is cheap to read."""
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
    if isinstance(value, list | tuple | deque | dict) and depth:
        items = reversed(value.values() if isinstance(value, Mapping) else value)
        return [len(value), *(_glance(item, depth - 1) for item in islice(items, _ITEMS_READ))]
    return None

"""Takes a resume's digests at every step, and reads the variables that may explain a difference."""

import json
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from orchestra.callbacks import HOOK_NAMES, TrainerCallback
from orchestra.callbacks.callback_states import CONTROL_NAME
from orchestra.codec import JSON_SCALARS, is_tensor
from orchestra.codec.arrays import as_whole, dense_bytes, fingerprint
from orchestra.drill._records import Inputs
from orchestra.lifecycle import LiveRun, UserParts
from orchestra.rng import generators, global_rng
from orchestra.state import digests

# An attribute may hold a whole dataset, and is read at every step.
_ITEMS_READ = 16
_DEPTH_READ = 3
_BYTES_READ = 1 << 20
_NO_STATE = (ModuleType, FunctionType, type)


def inputs_of(run: LiveRun, step: int, batches: list[Any], package: str | None) -> Inputs:
    """*package* is that of the user's own loop, if the run has one."""
    weights, parts = weights_of(run)
    return Inputs(
        step=step,
        ranks=run._ranks.size,
        batch=str(digests.of_batch(batches)),
        whole_batch=str(run._driver.batch_digest()) if batches else "",
        random={name: fingerprint(state) for name, state in global_rng.capture().items()},
        weights=weights,
        parts=parts,
        variables=_loop_variables(run, package) if package else {},
        exported=dict(_exported(run)),
        attributes={
            f"{name}.{attribute}": value
            for name, callback in _users_callbacks(run)
            for attribute, value in variables_of(callback).items()
        },
    )


def weights_of(run: LiveRun) -> tuple[str, dict[str, str]]:
    """Return the fingerprint of all that is trained, and that of each of the user's parts.

    Under `rank_invariant` it is the same on any number of ranks, and all have to call it.
    """
    arrays: dict[str, Any] = {}
    named: dict[str, str] = {}
    is_invariant = run._arguments.get("rank_invariant")
    for part in run._parts:
        if not isinstance(part, UserParts):
            arrays |= as_whole(part.weights()) if is_invariant else part.digested()
            continue
        packed, left = part.live.pack()
        for name, plain in packed.items():
            own = {key: left.pop(key) for key in list(left) if f"{key}.".startswith(f"{name}.")}
            named[name] = fingerprint([json.dumps(plain, sort_keys=True), own])
        arrays |= left
    return str(digests.of_weights(arrays | named)), named


def calling_package() -> str:
    """Return that of the code which is entering a run."""
    packages = map(_package_running, _frames())
    others = (each for each in packages if each not in ("orchestra", "contextlib"))
    return next(others, "__main__")


def variables_of(callback: object) -> dict[str, str]:
    """Return the fingerprints of its attributes, and of the globals that its methods name."""
    variables = {**getattr(callback, "__dict__", {}), **dict(_globals_of(callback))}
    packages = (_package_of(callback), "__main__")
    return {name: fingerprint(_glance(v, _DEPTH_READ, packages)) for name, v in variables.items()}


def hooks_of(run: LiveRun) -> dict[str, list[str]]:
    return {
        name: [hook for hook in HOOK_NAMES if _overrides(callback, hook)]
        for name, callback in _users_callbacks(run)
    }


def _loop_variables(run: LiveRun, package: str) -> dict[str, str]:
    """Read the user's frames on the stack, since what a loop forgets is not among its parts."""
    packages, variables = (package, "__main__"), dict[str, Any]()
    for frame in _frames():
        if _package_running(frame) in packages:
            named = frame.f_globals.keys() & frame.f_code.co_names
            seen = {name: frame.f_globals[name] for name in named} | dict(frame.f_locals)
            attributes = getattr(seen.pop("self", None), "__dict__", {})
            variables = seen | {f"self.{name}": v for name, v in attributes.items()} | variables
    objects = (
        each
        for p in run._parts
        if isinstance(p, UserParts)
        for each in list(p.live.objects().values())
    )
    # Callbacks are read apart, and loading changes the private attributes of torch's objects.
    skipped = {*map(id, run._callbacks.exportables()), *map(id, filter(_is_torchs, objects))}
    prints = {}
    for name, value in variables.items():
        # A script holds anything, such as a sparse tensor, or a dict that a thread is changing.
        with suppress(Exception):
            if not (name.startswith("__") or isinstance(value, _NO_STATE)):
                prints[name] = fingerprint(
                    _glance(value, _DEPTH_READ, (*packages, "torch"), skipped)
                )
    return prints


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _package_running(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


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
        if not cls.__module__.startswith(("orchestra.", "transformers.")):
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


def _is_torchs(value: object) -> bool:
    return any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)


def _numbered(name: str, index: int) -> str:
    return f"{name}#{index + 1}" if index else name


def _overrides(callback: object, hook: str) -> bool:
    return getattr(type(callback), hook, None) not in (None, getattr(TrainerCallback, hook))


def _glance(
    value: Any, depth: int, packages: Collection[str], skipped: Collection[int] = ()
) -> Any:
    """Return as much of *value* as is cheap to read, looking into the objects of *packages*.

    Only a loop's variables are read with torch among them, since a callback may hold the model.
    """
    if type(value) in JSON_SCALARS:
        return value
    if id(value) in skipped:
        return None
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return value if dense_bytes(value) <= _BYTES_READ else None
    if generators.is_generator(value):
        return fingerprint(generators.state_of(value))
    if isinstance(value, set | frozenset):
        return len(value)
    if "torch" in packages and hasattr(type(value), "named_parameters"):
        plain = [each for each in vars(value).values() if not isinstance(each, dict | set)]
        value = [*value.parameters(), *value.buffers(), *plain[-_ITEMS_READ // 2 :]]
    elif _package_of(value) in packages and not isinstance(value, dict | list | tuple):
        is_loader = _package_of(value) == "torch" and not hasattr(value, "state_dict")
        value = None if is_loader else getattr(value, "__dict__", None)
    if isinstance(value, list | tuple | deque | dict) and depth:
        items = reversed(value.values() if isinstance(value, Mapping) else value)
        glances = (
            _glance(item, depth - 1, packages, skipped) for item in islice(items, _ITEMS_READ)
        )
        return [len(value), *glances]
    return None

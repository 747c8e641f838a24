"""Saves the user's parts, and puts a saved state back into the very same objects.

Each object is known by its path, such as `parts['stats']['losses']`. One that was there at the
start is stored as `{"$at": [path, ...]}`, and is filled again. Other data is built anew.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np

from orchestra.codec import is_sharded, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.codec.packing import Packer, Unpacker, unstorable
from orchestra.errors import UnstorableError
from orchestra.state._kinds import Array, Generator, Module, Optimizer, Stateful, kind_of

_ROOT = "parts"
_CONTAINERS = (dict, list, deque)
# Further items are bulk data, such as a buffer's transitions, which nobody else holds by name;
# unless they are arrays or live objects that were there at the start.
_ITEMS_IN_PLACE = 256
_TABLES_FROM = 32

_REMEDY = (
    "Give it state_dict() and load_state_dict(), or keep what changes in a dict of numbers, "
    "strings, arrays, tensors and generators."
)


class Parts:
    """*saved_elsewhere* are the parameters of a Trainer's model."""

    def __init__(self, parts: Mapping[str, Any], saved_elsewhere: Iterable[Any] = ()) -> None:
        self._parts = parts
        self._first = dict(_walk(parts, _ROOT))
        self._objects = {p: kind(v) for p, v in self._first.items() if (kind := kind_of(v))}
        self._known = {id(self._first[path]) for path in self._objects}
        self._names, self._saved_elsewhere = list(parts), list(saved_elsewhere)
        for name, part in parts.items():
            if not _can_be_filled(part):
                raise UnstorableError(
                    f"{_ROOT}[{name!r}] is a {type(part).__name__}, which cannot be restored in "
                    f"place. {_REMEDY}"
                )
        self.pack()

    def generators(self) -> dict[str, Any]:
        return {path: each.value for path, each in self._objects.items() if type(each) is Generator}

    def objects(self) -> list[Any]:
        """Return the models, optimisers and so on, as they were given."""
        return [self._first[path] for path in self._objects]

    def pack(self) -> tuple[Any, dict[str, Any]]:
        """Return JSON data, and the arrays that it refers to, which are still live."""
        if self._parts.keys() != set(self._names):
            raise UnstorableError(
                f"The parts were {self._names} when the run began, and a resume could not load "
                f"{list(self._parts)} into those. Keep what comes and goes in a dict among them."
            )
        packer = _PartsPacker(self)
        try:
            packed = {
                name: packer.pack(part, f"{_ROOT}[{name!r}]") for name, part in self._parts.items()
            }
        except RecursionError:
            raise unstorable("the parts", "they nest too deeply, or hold themselves") from None
        return packed, packer.arrays

    def restore(self, packed: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        """Raise ValueError, with the path, if an object is missing or cannot take its state."""
        unpacker = _PartsUnpacker(self, arrays)
        for name, each in packed.items():
            if (part := unpacker.unpack(each)) is not self._parts[name]:
                if not isinstance(self._parts, MutableMapping):
                    raise ValueError(f"{_ROOT}[{name!r}] cannot be restored in place")
                self._parts[name] = part

    def _object_at(self, path: str, value: Any) -> Stateful | None:
        """The script may put a new object in the place of one of its class.

        Two that change places are refused, since a resume would load each into the other.
        """
        known = self._objects.get(path)
        if known is None or self._first[path] is value:
            return known
        is_alike = type(value) is type(self._first[path]) and kind_of(value)
        return type(known)(value) if is_alike and id(value) not in self._known else None

    def _held_parameters(self) -> set[int]:
        values = [each.value for each in self._objects.values() if type(each) is Array]
        modules = (each.value for each in self._objects.values() if type(each) is Module)
        held = (parameter for module in modules for parameter in module.parameters())
        return set(map(id, [*values, *held, *self._saved_elsewhere]))


class _PartsPacker(Packer):
    def __init__(self, parts: Parts) -> None:
        super().__init__(inline_bytes=-1, tables_from=_TABLES_FROM)
        self._parts = parts
        self._paths: dict[int, str] = {}

    def pack(self, value: Any, where: str) -> Any:
        first = self._parts._first.get(where)
        if live := self._parts._object_at(where, value):
            return self._once(value, where) or self._state(live, where)
        if first is not None and isinstance(value, _CONTAINERS) and type(value) is type(first):
            return self._once(value, where) or {"$at": [where, *self._contents(value, where)]}
        if value is first and _is_array(value):
            return self._once(value, where) or self._state(Array(value), where)
        if kind_of(value) and not _is_array(value):
            raise UnstorableError(
                f"Cannot store {where}: this {type(value).__name__} was not there when the run "
                "began, so a resume would have nothing to load it into. Put it among the parts "
                "beforehand, or keep a copy of its state_dict() instead."
            )
        return super().pack(value, where)

    def refusal(self, value: Any, where: str) -> UnstorableError:
        return UnstorableError(
            f"Cannot store {where}: it is a {type(value).__name__}, and checkpoints hold no "
            f"pickle. {_REMEDY}"
        )

    def array(self, array: Any, where: str) -> Any:
        if hasattr(array, "mask") and isinstance(array, np.ma.MaskedArray):
            raise self.refusal(array, where)
        if is_sharded(array):
            raise UnstorableError(
                f"Cannot store {where}: it is sharded over the ranks. Wrap the model in "
                "DistributedDataParallel, or train it with Trainer and fsdp=True."
            )
        return None if is_unmaterialized(array) else super().array(array, where)

    def key_for(self, where: str) -> str:
        """Name an array `maker.weights.0.bias`, so that a reader of its file can find it."""
        key = where.removeprefix(_ROOT).replace("][", ".").translate(str.maketrans("", "", "[]'"))
        is_usable = key.isprintable() and key not in (*self.arrays.keys() & {key}, "__metadata__")
        return key if is_usable else f"#{len(self.arrays)}"

    def _once(self, value: Any, where: str) -> dict[str, str] | None:
        path = self._paths.setdefault(id(value), where)
        return None if path == where else {"$same": path}

    def _state(self, live: Stateful, where: str) -> dict[str, Any]:
        if isinstance(live, Optimizer):
            live.holds = self._parts._held_parameters()
        return {"$state": [where, type(live.value).__name__, super().pack(live.save(), where)]}

    def _contents(self, container: Any, where: str) -> list[Any]:
        """Return the items that are known by their paths, and then the others."""
        if getattr(container, "__dict__", None):
            raise self.refusal(container, where)
        keys = list(container) if isinstance(container, dict) else None
        values = list(container.values() if keys is not None else container)
        known, head = self._parts._first, 0
        for index, key in enumerate(
            islice(keys or range(len(values)), _ITEMS_IN_PLACE + len(known))
        ):
            first = known.get(f"{where}[{key!r}]")
            if first is not None and (index < _ITEMS_IN_PLACE or first is values[index]):
                head = index + 1
        while head < len(values) and kind_of(values[head]):
            head += 1
        names = keys or range(head)
        items = [
            self.pack(value, f"{where}[{key!r}]")
            for key, value in zip(names, values[:head], strict=False)
        ]
        rest = self.items(values[head:], where, names[head:] if keys else range(head, len(values)))
        return [items, rest, keys and self.items(keys, f"a key of {where}")]


class _PartsUnpacker(Unpacker):
    def __init__(self, parts: Parts, arrays: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self._parts = parts
        # As they are now, since code that ran again may have put new objects in their places.
        self._current = {**parts._first, **dict(_walk(parts._parts, _ROOT))}
        self._restored: dict[str, Any] = {}
        self._filled: set[int] = set()

    def unpack(self, packed: Any) -> Any:
        match packed:
            case {"$same": path}:
                return self._restored[path]
            case {"$state": [path, kind, state]}:
                return self._restored.setdefault(path, self._loaded(path, kind, state))
            case {"$at": [path, items, rest, keys]}:
                return self._refilled(path, items, rest, keys)
        return super().unpack(packed)

    def _loaded(self, path: str, kind: str, state: Any) -> Any:
        value, first = self._current.get(path), self._parts._first.get(path)
        live = self._parts._object_at(path, value)
        if live is None and _is_array(first):
            live = Array(value := first)
        if live is None and kind in ("ndarray", "Tensor"):
            return self.unpack(state["values"])
        if live is None or type(live.value).__name__ != kind:
            found = "missing" if live is None else f"a {type(live.value).__name__}"
            raise ValueError(f"{path} was a {kind}, and is now {found}")
        try:
            live.load(state, self.unpack)
        except (ValueError, RuntimeError, KeyError) as error:
            raise ValueError(f"{path} cannot take its state: {error}") from error
        return value

    def _refilled(self, path: str, items: Any, rest: Any, keys: Any) -> Any:
        container = self._current.get(path)
        if not isinstance(container, _CONTAINERS):
            raise ValueError(f"{path} was a dict, a list or a deque, and is not now")
        if id(container) in self._filled:  # two names for one object had parted by the save
            container = container.copy()
        self._filled.add(id(container))
        self._restored[path] = container
        values = [*self.unpack(items), *self.unpack(rest)]
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(self.unpack(keys), values, strict=True):
                container[key] = value
        else:
            container.extend(values)
        return container


def _walk(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield what can be restored in place, or holds something that can."""
    if kind_of(value) or _is_array(value):
        yield path, value
    elif isinstance(value, (*_CONTAINERS, tuple, Mapping)) and id(value) not in above:
        yield path, value
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for index, (key, item) in enumerate(items):
            if index >= _ITEMS_IN_PLACE and not (kind_of(item) or _is_array(item)):
                break
            yield from _walk(item, f"{path}[{key!r}]", (*above, id(value)))


def _can_be_filled(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_be_filled, value))
    return isinstance(value, _CONTAINERS) or _is_array(value) or kind_of(value) is not None


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)

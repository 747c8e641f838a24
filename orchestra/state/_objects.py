"""Saves live objects, and puts a saved state back into the very same ones.

Each object is known by its path, such as `parts['stats']['losses']`. One that was there at the
start is stored as `{"$at": [path, ...]}`, and is filled again. Other data is built anew.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from orchestra.codec import is_sharded, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.codec.packing import Packer, Unpacker, unstorable
from orchestra.errors import UnstorableError
from orchestra.state._kinds import Array, Module, Optimizer, Stateful, kind_of

CONTAINERS = (dict, list, deque)
# Further items are bulk data, such as a buffer's transitions, which nobody else holds by name;
# unless they are arrays or live objects that were there at the start.
_ITEMS_IN_PLACE = 256
_TABLES_FROM = 32
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}

REMEDY = (
    "Give it state_dict() and load_state_dict(), or keep what changes in a dict of numbers, "
    "strings, arrays, tensors and generators."
)


class LiveObjects:
    """Knows some values by their paths, and all that is in them.

    An optimiser saves its parameters too, unless they are *saved_elsewhere* or it *is_found*.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        saved_elsewhere: Iterable[Any] = (),
        *,
        is_found: bool = False,
    ) -> None:
        self.first: dict[str, Any] = {}
        self.objects: dict[str, Stateful] = {}
        self._known: set[int] = set()
        self._saved_elsewhere, self._is_found = list(saved_elsewhere), is_found
        self.add(values)

    def add(self, values: Mapping[str, Any]) -> None:
        for path, value in walk({p: v for p, v in values.items() if p not in self.first}).items():
            self.first[path] = value
            if kind := kind_of(value):
                self.objects[path] = kind(value)
                self._known.add(id(value))

    def pack(
        self, values: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, UnstorableError]]:
        """Return JSON data by path; its arrays, which are still live; and what cannot be stored."""
        packer, packed = _LivePacker(self), {}
        for path, value in values.items():
            try:
                try:
                    packed[path] = packer.pack(value, path)
                except RecursionError:
                    raise unstorable(path, "it nests too deeply, or holds itself") from None
            except UnstorableError as error:
                others, arrays, refused = self.pack({p: v for p, v in values.items() if p != path})
                return others, arrays, {path: error, **refused}
        return packed, packer.arrays, {}

    def restore(
        self, packed: dict[str, Any], arrays: Mapping[str, Any], current: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """Return the values by path, and where an object is not what was loaded into it.

        Raise ValueError, with the path, if an object is missing or cannot take its state.
        """
        unpacker = _LiveUnpacker(self, arrays, current)
        values = {path: unpacker.unpack(each) for path, each in packed.items()}
        return values, unpacker.mismatches()

    def _object_at(self, path: str, value: Any) -> Stateful | None:
        """The script may put a new object in the place of one of its class.

        Two that change places are refused, since a resume would load each into the other.
        """
        known = self.objects.get(path)
        if known is None or self.first[path] is value:
            return known
        is_alike = type(value) is type(self.first[path]) and kind_of(value)
        return type(known)(value) if is_alike and id(value) not in self._known else None

    def _loose_parameters(self, optimizer: Optimizer) -> set[int]:
        values = [each.value for each in self.objects.values() if type(each) is Array]
        modules = (each.value for each in self.objects.values() if type(each) is Module)
        held = [
            *values,
            *(p for module in modules for p in module.parameters()),
            *self._saved_elsewhere,
        ]
        loose = set(map(id, optimizer.parameters())) - set(map(id, held))
        return set() if self._is_found else loose


class _LivePacker(Packer):
    def __init__(self, live: LiveObjects) -> None:
        super().__init__(inline_bytes=-1, tables_from=_TABLES_FROM)
        self._live = live
        self._paths: dict[int, str] = {}

    def pack(self, value: Any, where: str) -> Any:
        first = self._live.first.get(where)
        if live := self._live._object_at(where, value):
            return self._once(value, where) or self._state(live, where)
        if first is not None and isinstance(value, CONTAINERS) and type(value) is type(first):
            tag = "$at" if value is first else "$instead"
            return self._once(value, where) or {tag: [where, *self._contents(value, where)]}
        if value is first and is_array(value):
            return self._once(value, where) or self._state(Array(value), where)
        if kind_of(value) and not is_array(value):
            raise UnstorableError(
                f"Cannot store {where}: this {type(value).__name__} was not there when the run "
                "began, so a resume would have nothing to load it into. Put it among the parts "
                "beforehand, or keep a copy of its state_dict() instead."
            )
        if type(value) in (set, frozenset):
            place = where if value is first else None
            return {"$set": [self.items(list(value), where), type(value) is frozenset, place]}
        if type(value).__name__ == "Size" and isinstance(value, tuple):
            return {"$size": list(value)}
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            return {"$default": [value.default_factory.__name__, super().pack(dict(value), where)]}  # type: ignore[union-attr]
        return super().pack(value, where)

    def refusal(self, value: Any, where: str) -> UnstorableError:
        return UnstorableError(
            f"Cannot store {where}: it is a {type(value).__name__}, and checkpoints hold no "
            f"pickle. {REMEDY}"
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
        key = where.removeprefix("parts").replace("][", ".").translate(str.maketrans("", "", "[]'"))
        is_usable = key.isprintable() and key not in (*self.arrays.keys() & {key}, "__metadata__")
        return key if is_usable else f"#{len(self.arrays)}"

    def _once(self, value: Any, where: str) -> dict[str, str] | None:
        path = self._paths.setdefault(id(value), where)
        return None if path == where else {"$same": path}

    def _state(self, live: Stateful, where: str) -> dict[str, Any]:
        if isinstance(live, Optimizer):
            live.loose = self._live._loose_parameters(live)
            live.is_first = live is self._live.objects[where]
        return {"$state": [where, type(live.value).__name__, super().pack(live.save(), where)]}

    def _contents(self, container: Any, where: str) -> list[Any]:
        """Return the items that are known by their paths, and then the others."""
        if getattr(container, "__dict__", {}).keys() - {"_metadata"}:  # a state_dict has that
            raise self.refusal(container, where)
        keys = list(container) if isinstance(container, dict) else None
        values = list(container.values() if keys is not None else container)
        known, head = self._live.first, 0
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


class _LiveUnpacker(Unpacker):
    def __init__(
        self, live: LiveObjects, arrays: Mapping[str, Any], current: Mapping[str, Any]
    ) -> None:
        super().__init__(arrays)
        self._live = live
        # As they are now, since code that ran again may have put new objects in their places.
        self._current = live.first | walk(current)
        self._checks: list[Iterator[str]] = []
        self._restored: dict[str, Any] = {}
        self._filled: set[int] = set()

    def unpack(self, packed: Any) -> Any:
        match packed:
            case {"$same": path}:
                return self._restored[path]
            case {"$state": [path, kind, state]}:
                return self._restored.setdefault(path, self._loaded(path, kind, state))
            case {"$at": [path, items, rest, keys]}:
                return self._refilled(path, items, rest, keys, is_first=True)
            case {"$instead": [path, items, rest, keys]}:
                return self._refilled(path, items, rest, keys, is_first=False)
            case {"$set": [items, is_frozen, path]}:
                members = (frozenset if is_frozen else set)(self.unpack(items))
                if type(current := self._current.get(path)) is not set:
                    return members
                current.clear()
                current |= members
                return current
            case {"$size": lengths}:
                return sys.modules["torch"].Size(lengths)
            case {"$default": [factory, items]}:
                return defaultdict(_FACTORIES[factory], self.unpack(items))
        return super().unpack(packed)

    def mismatches(self) -> list[str]:
        """Only once all is loaded, since one object's loading may change another."""
        return [found for check in self._checks for found in check]

    def _loaded(self, path: str, kind: str, state: Any) -> Any:
        value, first = self._current.get(path), self._live.first.get(path)
        live = self._live._object_at(path, value)
        if live is None and is_array(first):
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
        self._checks.append(live.differences(state, self.unpack, path))
        return value

    def _refilled(self, path: str, items: Any, rest: Any, keys: Any, *, is_first: bool) -> Any:
        # The saving attempt may have begun with objects that an earlier one had filled.
        container = self._current.get(path, [] if keys is None else {})
        if not isinstance(container, CONTAINERS):
            raise ValueError(f"{path} was a dict, a list or a deque, and is not now")
        # What the run had put aside by the save, or two names had in common, may still be in use.
        was_replaced = not is_first and container is self._live.first.get(path)
        if was_replaced or id(container) in self._filled:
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


def walk(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return by path what can be restored in place, or holds something that can."""
    return dict(each for path, value in values.items() for each in _walk(value, path))


def _walk(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if kind_of(value) or is_array(value) or type(value) is set:
        yield path, value
    elif isinstance(value, (*CONTAINERS, tuple, Mapping)) and id(value) not in above:
        yield path, value
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for index, (key, item) in enumerate(items):
            if index >= _ITEMS_IN_PLACE and not (kind_of(item) or is_array(item)):
                break
            yield from _walk(item, f"{path}[{key!r}]", (*above, id(value)))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)

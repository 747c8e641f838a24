"""`Parts`: the objects that the user names, which are saved whole."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from orchestra.errors import UnstorableError
from orchestra.events.internal import is_timing
from orchestra.state._kinds import Generator, Module, kind_of
from orchestra.state._objects import CONTAINERS, REMEDY, LiveObjects, is_array, walk


class Parts:
    """*saved_elsewhere* are the parameters of a Trainer's model."""

    def __init__(self, parts: Mapping[str, Any], saved_elsewhere: Iterable[Any] = ()) -> None:
        self._parts = parts
        self._paths = {name: f"parts[{name!r}]" for name in parts}
        self._live = LiveObjects(self._by_path(), saved_elsewhere)
        for path, part in self._by_path().items():
            if not _can_be_filled(part):
                raise UnstorableError(
                    f"{path} is a {type(part).__name__}, which cannot be restored in place. "
                    f"{REMEDY}"
                )
        self.pack()

    def generators(self) -> dict[str, Any]:
        return {p: each.value for p, each in self._live.objects.items() if type(each) is Generator}

    def objects(self) -> dict[str, Any]:
        """Return the models, optimisers and so on by path, as they were given."""
        return {path: self._live.first[path] for path in self._live.objects}

    def everything(self) -> list[Any]:
        """Return those, and the containers and arrays."""
        return list(self._live.first.values())

    def current(self) -> dict[str, Any]:
        """Return by path the objects, containers and arrays that the parts hold now."""
        return walk(self._by_path())

    def weights(self) -> dict[str, Any]:
        """Return the modules' tensors, and the arrays at the paths which had one at the start."""
        weights = {
            path: value
            for path, value in self.current().items()
            if is_array(value) and path in self._live.first
            if not any(map(is_timing, path.split("'")))
        }
        for path, each in self._live.objects.items():
            if type(each) is Module:
                weights |= {f"{path}.{name}": v for name, v in each.value.state_dict().items()}
        return weights

    def pack(self) -> tuple[Any, dict[str, Any]]:
        """Return JSON data by name, and the arrays that it refers to, which are still live."""
        packed, arrays, refused = self._live.pack(self._by_path())
        for error in refused.values():
            raise error
        return {name: packed[path] for name, path in self._paths.items()}, arrays

    def restore(self, packed: dict[str, Any], arrays: Mapping[str, Any]) -> list[str]:
        """Return where a part is not what was loaded. Raise ValueError if one does not fit."""
        by_path = {self._paths[name]: each for name, each in packed.items()}
        values, mismatches = self._live.restore(by_path, arrays, self._by_path())
        for name, path in self._paths.items():
            if values[path] is not self._parts[name]:
                if not isinstance(self._parts, MutableMapping):
                    raise ValueError(f"{path} cannot be restored in place")
                self._parts[name] = values[path]
        return mismatches

    def _by_path(self) -> dict[str, Any]:
        if self._parts.keys() != self._paths.keys():
            raise UnstorableError(
                f"The parts were {list(self._paths)} when the run began, and a resume could not "
                f"load {list(self._parts)} into those. Keep what comes and goes in a dict "
                "among them."
            )
        return {path: self._parts[name] for name, path in self._paths.items()}


def _can_be_filled(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_be_filled, value))
    return isinstance(value, CONTAINERS) or is_array(value) or kind_of(value) is not None

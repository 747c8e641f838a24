"""Saves what a `Search` has found to have changed, and puts it back."""

from collections.abc import Iterator, Mapping
from typing import Any

from orchestra.codec import JSON_SCALARS
from orchestra.state import _slots
from orchestra.state._objects import LiveObjects
from orchestra.state._search import Changes, Search, Slot
from orchestra.state._slots import ABSENT
from orchestra.state._summaries import is_array

_MOST_SETTINGS = 256


class FoundState:
    def __init__(self, search: Search) -> None:
        self.search = search
        self._objects = LiveObjects({}, is_found=True)
        self._settings = {
            path: {k: v for k, v in value.items() if type(k) is str and type(v) in JSON_SCALARS}
            for path, value in search.first_data().items()
            if isinstance(value, dict) and len(value) <= _MOST_SETTINGS
        }
        """A dict is saved whole, but an item that no run has changed stays the script's to set."""
        self.anchor()

    def anchor(self) -> None:
        """Note the objects that are to be filled in place, since others may hold them too."""
        first = self.search.first_data()
        self._objects.add({p: v for p, v in first.items() if type(v) not in JSON_SCALARS})

    def pack(self, changes: Changes) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return JSON data and its arrays. What cannot be stored after all joins `changes.lost`."""
        slots = {slot.path: slot for slot in changes.data}
        values, arrays, refused = self._objects.pack({p: slot.value for p, slot in slots.items()})
        changes.lost += [f"{path} ({type(slots[path].value).__name__})" for path in refused]
        packed = {
            "data": [[slots[p].holder, *slots[p].step, value] for p, value in values.items()],
            "links": [[slot.holder, *slot.step, slot.value] for slot in changes.links],
            "unchanged": {p: keys for p in values if (keys := self._unchanged(slots[p]))},
        }
        return packed if any(packed.values()) else {}, arrays

    def restore(
        self, packed: dict[str, Any], arrays: Mapping[str, Any], *, weights_of: str | None = None
    ) -> tuple[list[str], list[str]]:
        """Return the paths that were put back, and what is amiss.

        With *weights_of*, only that root's arrays are put back.
        """
        holders, missing = self.search.holders(), []

        def placed(entries: list[Any]) -> Iterator[Slot]:
            for holder, how, key, value in entries:
                slot = Slot(holder, (how, key), value)
                if holder in holders:
                    yield slot
                else:
                    missing.append(f"{slot.path} has no object to go into")

        slots = {slot.path: slot for slot in placed(packed["data"])}
        current = {p: _slots.get(holders[slot.holder], slot.step) for p, slot in slots.items()}
        if weights_of:
            paths = (p for p in slots if p.startswith(f"{weights_of}.") and is_array(current[p]))
            slots = {path: slots[path] for path in paths}
        saved = {path: slot.value for path, slot in slots.items()}
        loaded, mismatches = self._objects.restore(saved, arrays, current)
        for path, slot in slots.items():
            self.search.keep_saving(slot._replace(value=current[path]))
            settings = self._settings.get(path, {})
            for key in settings.keys() & packed["unchanged"].get(path, ()):
                loaded[path][key] = settings[key]
            if loaded[path] is not current[path] and _slots.can_put(slot.step):
                _slots.put(holders[slot.holder], slot.step, loaded[path])
        for slot in placed([] if weights_of else packed["links"]):
            if slot.value is None or slot.value in holders:
                _slots.put(holders[slot.holder], slot.step, holders.get(slot.value, ABSENT))
        return list(slots), missing + mismatches

    def _unchanged(self, slot: Slot) -> list[str]:
        settings = self._settings.get(slot.path, {}) if isinstance(slot.value, dict) else {}
        return [key for key, first in settings.items() if slot.value.get(key, ABSENT) is first]

"""Exports the state of callbacks, and gives it back to them."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from orchestra.codec import strict_json
from orchestra.codec.packing import Packer, Unpacker, unpack
from orchestra.core import TrainerControl, is_exportable
from orchestra.dataset import DSCallback
from orchestra.errors import UnstorableError
from orchestra.state import arguments_of, assign, digests, kind_of, state_of, stray_attributes
from orchestra.support import logger

CONTROL_NAME = TrainerControl.__name__
# Larger arrays, such as averaged weights, would swell the journal at every save.
_INLINE_BYTES = 4096
_TABLES_FROM = 1000
_STATE_DICT = "state_dict"

Arguments = dict[str, list[dict[str, Any] | None]]
"""For each class name, the packed constructor arguments of its callbacks, where known."""


@attrs.frozen
class Exported:
    """A value for `TrainerState.stateful_callbacks`, and the large arrays that it refers to."""

    states: dict[str, Any]
    arrays: dict[str, Any]
    needs_format_2: bool = False
    problems: list[str] = attrs.Factory(list)
    """What a resume would fail to restore."""


class _StatePacker(Packer):
    def is_bulk(self, values: Sequence[Any]) -> bool:
        """A list of plain data stays one, for those who read `stateful_callbacks`."""
        first = Packer(0).pack(values[0], "an exported item")
        return isinstance(values, deque) or b'{"$' in strict_json.encode(first)


def export(callbacks: Iterable[object], control: TrainerControl) -> Exported:
    packer = _StatePacker(_INLINE_BYTES, checksums=True, tables_from=_TABLES_FROM)
    states: dict[str, Any] = {}
    problems: list[str] = []
    for name, group in _by_name(callbacks, has_state).items():
        entries = []
        for callback in group:
            if is_exportable(callback):
                entries.append(packer.pack(state := state_of(callback), f"{name}.state()"))
                problems += stray_attributes(callback, state)
                continue
            try:  # it did not ask to be saved, so that is no reason to end its run
                entries.append(
                    {_STATE_DICT: packer.pack(callback.state_dict(), f"{name}.state_dict()")}
                )
            except UnstorableError as error:
                entries.append({})
                problems.append(f"{error} Until then, a resume does not restore {name}.")
        states[name] = entries if len(entries) > 1 else entries[0]
    states[CONTROL_NAME] = TrainerControl.state(control)
    return Exported(states, packer.arrays, packer.needs_format_2, problems)


def has_state(callback: object) -> bool:
    return is_exportable(callback) or kind_of(callback) is not None


def load_state_dicts(callbacks: Iterable[object], saved: Exported) -> list[str]:
    """Restore those that have no mixin. Return where one is not what was loaded into it."""
    mismatches: list[str] = []
    for name, group in _by_name(callbacks, has_state).items():
        for callback, entry in zip(group, _entries(saved.states, name), strict=False):
            if not is_exportable(callback) and _STATE_DICT in entry:
                packed, read = entry[_STATE_DICT], Unpacker(saved.arrays).unpack
                callback.load_state_dict(read(packed))
                mismatches += digests.differences(packed, read, callback.state_dict(), name)
    return mismatches


class GivenArguments:
    """Finds the constructor arguments that the user gave to a trainer's callbacks.

    Training may change those. One that stands as the last `train()` left it is not the user's.
    """

    def __init__(self) -> None:
        self._given: Arguments = {}
        self._left: Arguments = {}

    def before_training(self, callbacks: Iterable[object]) -> Arguments:
        current = _constructor_arguments(callbacks)
        for name, group in current.items():
            for index, arguments in enumerate(group):
                given, left = _at(self._given, name, index), _at(self._left, name, index)
                if arguments and given and left:
                    group[index] = {**arguments, **given, **strict_json.differing(arguments, left)}
        self._given, self._left = current, {}
        return current

    def after_training(self, callbacks: Iterable[object]) -> None:
        # A state() that fails has already ended the training with its own error.
        with suppress(Exception):
            self._left = _constructor_arguments(callbacks)


def saved_control(states: Mapping[str, Any]) -> TrainerControl | None:
    return TrainerControl.from_state(states[CONTROL_NAME]) if CONTROL_NAME in states else None


def warn_of_unmatched(callbacks: Iterable[object], states: Mapping[str, Any]) -> None:
    if names := sorted(states.keys() - _by_name(callbacks, has_state).keys() - {CONTROL_NAME}):
        logger.warning(
            f"The checkpoint has the state of callbacks that this run lacks: "
            f"{', '.join(names)}. That state is ignored; add them to restore it."
        )


def restore_by_replacing(callbacks: list[Any], saved: Exported) -> None:
    """Swap each paired callback for a new one at the end of the list, as Transformers does."""
    # A dataset callback has to stay the object that its map knows. The pipeline restores it.
    pairs = [pair for pair in _pairs(callbacks, saved) if not isinstance(pair[2], DSCallback)]
    rebuilt = [
        type(callback).from_state({"args": {}, "attributes": {}, **entry})
        for _, _, callback, entry in pairs
    ]
    replaced = {id(callback) for _, _, callback, _ in pairs}
    callbacks[:] = [*(each for each in callbacks if id(each) not in replaced), *rebuilt]


def restore_in_place(
    callbacks: Iterable[object], saved: Exported, changed: Arguments, weights: Collection[Any]
) -> None:
    """Give each paired callback its saved state, but for the arguments that the user *changed*.

    An attribute that is one of the model's *weights* is replaced, and not written to.
    """
    for name, index, callback, entry in _pairs(callbacks, saved):
        kept = unpack(_at(changed, name, index) or {})
        arguments = {**entry.get("args", {}), **kept}
        attributes = {key: v for key, v in entry.get("attributes", {}).items() if key not in kept}
        assign(callback, {**entry, "args": arguments, "attributes": attributes}, weights)


def changed_arguments(before: Arguments, now: Arguments) -> Arguments:
    """Return the arguments that differ from those that the run was given *before*, and say so."""
    changed: Arguments = {}
    for name, group in now.items():
        changed[name] = []
        for index, arguments in enumerate(group):
            old = _at(before, name, index)
            differing = {} if old is None else strict_json.differing(arguments or {}, old)
            changed[name].append(differing)
            for key, value in differing.items():
                logger.info(
                    f"{name} keeps its new {key}={value!r}; the run had {(old or {}).get(key)!r}."
                )
    return changed


def _by_name(
    callbacks: Iterable[object], is_wanted: Callable[[object], bool] = is_exportable
) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for callback in filter(is_wanted, callbacks):
        groups[type(callback).__name__].append(callback)
    return groups


def _entries(states: Mapping[str, Any], name: str) -> list[Any]:
    entries = states.get(name, [])
    return entries if isinstance(entries, list) else [entries]


def _constructor_arguments(callbacks: Iterable[object]) -> Arguments:
    return {name: list(map(arguments_of, group)) for name, group in _by_name(callbacks).items()}


def _pairs(callbacks: Iterable[object], saved: Exported) -> list[tuple[str, int, Any, Any]]:
    """Pair first with first and second with second, in the order of class names."""
    pairs = []
    for name, group in sorted(_by_name(callbacks).items()):
        for index, (callback, entry) in enumerate(
            zip(group, _entries(saved.states, name), strict=False)
        ):
            pairs.append((name, index, callback, unpack(entry, saved.arrays)))
    return pairs


def _at(arguments: Arguments, name: str, index: int) -> dict[str, Any] | None:
    group = arguments.get(name, [])
    return group[index] if index < len(group) else None


def unrestored(callbacks: Iterable[object], saved: Exported, changed: Arguments) -> list[str]:
    """Say where a callback does not export again what it has just been given."""
    mismatches: list[str] = []
    read = Unpacker(saved.arrays).unpack
    for name, group in _by_name(callbacks).items():
        for index, (callback, entry) in enumerate(
            zip(group, _entries(saved.states, name), strict=False)
        ):
            if not _at(changed, name, index):
                now = state_of(callback).get("attributes", {})
                before = {key: v for key, v in entry.get("attributes", {}).items() if key in now}
                mismatches += digests.differences(before, read, now, name)
    return mismatches

"""Exports the state of callbacks, and gives it back to them."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from orchestra.codec import strict_json
from orchestra.codec.packing import Packer, unpack
from orchestra.core import ExportableState, TrainerControl, is_exportable
from orchestra.dataset import DSCallback
from orchestra.state import arguments_of, assign, state_of
from orchestra.support import logger

CONTROL_NAME = TrainerControl.__name__
# Larger arrays, such as averaged weights, would swell the journal at every save.
_INLINE_BYTES = 4096
_TABLES_FROM = 1000

Arguments = dict[str, list[dict[str, Any] | None]]
"""For each class name, the packed constructor arguments of its callbacks, where known."""


@attrs.frozen
class Exported:
    """A value for `TrainerState.stateful_callbacks`, and the large arrays that it refers to."""

    states: dict[str, Any]
    arrays: dict[str, Any]
    has_tables: bool = False


class _StatePacker(Packer):
    def is_bulk(self, values: Sequence[Any]) -> bool:
        """A list of plain data stays one, for those who read `stateful_callbacks`."""
        first = Packer(0).pack(values[0], "an exported item")
        return isinstance(values, deque) or b'{"$' in strict_json.encode(first)


def export(callbacks: Iterable[object], control: TrainerControl) -> Exported:
    packer = _StatePacker(_INLINE_BYTES, checksums=True, tables_from=_TABLES_FROM)
    states = {}
    for name, group in _by_name(callbacks).items():
        entries = [packer.pack(state_of(callback), f"{name}.state()") for callback in group]
        states[name] = entries if len(entries) > 1 else entries[0]
    states[CONTROL_NAME] = TrainerControl.state(control)
    return Exported(states, packer.arrays, packer.has_tables)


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
    if names := sorted(states.keys() - _by_name(callbacks).keys() - {CONTROL_NAME}):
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


def _by_name(callbacks: Iterable[object]) -> dict[str, list[ExportableState]]:
    groups = defaultdict(list)
    for callback in callbacks:
        if is_exportable(callback):
            groups[type(callback).__name__].append(callback)
    return groups


def _constructor_arguments(callbacks: Iterable[object]) -> Arguments:
    return {name: list(map(arguments_of, group)) for name, group in _by_name(callbacks).items()}


def _pairs(callbacks: Iterable[object], saved: Exported) -> list[tuple[str, int, Any, Any]]:
    """Pair first with first and second with second, in the order of class names."""
    pairs = []
    for name, group in sorted(_by_name(callbacks).items()):
        entries = saved.states.get(name, [])
        entries = entries if isinstance(entries, list) else [entries]
        for index, (callback, entry) in enumerate(zip(group, entries, strict=False)):
            pairs.append((name, index, callback, unpack(entry, saved.arrays)))
    return pairs


def _at(arguments: Arguments, name: str, index: int) -> dict[str, Any] | None:
    group = arguments.get(name, [])
    return group[index] if index < len(group) else None


def warn_of_unrestored(
    callbacks: Iterable[object], states: Mapping[str, Any], changed: Arguments
) -> None:
    """Say so if a callback does not export again what it has just been given."""
    now = export(callbacks, TrainerControl()).states
    for name in sorted(now.keys() & states.keys() - {CONTROL_NAME}):
        entries = (now[name], states[name])
        if any(changed.get(name, ())) or any(isinstance(entry, list) for entry in entries):
            continue
        new, old = (_without_keys(entry.get("attributes", {})) for entry in entries)
        if lost := sorted(strict_json.differing(old, new).keys() & new.keys()):
            logger.warning(
                f"{name} did not take back its saved {', '.join(lost)}, so this resume is not "
                'exact. The keys of "attributes" must be the names of its attributes.'
            )


def _without_keys(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out large arrays, whose keys depend on which other callbacks there are."""
    return {name: v for name, v in attributes.items() if b'"$array"' not in strict_json.encode(v)}

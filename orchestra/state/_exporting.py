"""Takes the state out of one `ExportableState`, and puts it back into the same object."""

from collections.abc import Collection
from typing import Any

from orchestra.codec import strict_json
from orchestra.codec.packing import pack, unpack
from orchestra.core import ExportableState, is_exportable_base
from orchestra.errors import UnstorableError
from orchestra.state._kinds import kind_of
from orchestra.state._refilling import Refiller


def state_of(callback: ExportableState) -> dict[str, Any]:
    state = callback.state()
    has_own_format = _has_own_from_state(callback)
    if not isinstance(state, dict) or not (
        has_own_format
        or all(key in ("args", "attributes") and isinstance(v, dict) for key, v in state.items())
    ):
        found = f"the keys {list(state)}" if isinstance(state, dict) else type(state).__name__
        raise UnstorableError(
            f'{type(callback).__name__}.state() must return {{"args": {{...}}, "attributes": '
            f"{{...}}}}, or nothing could be restored, but it returned {found}."
        )
    return state


def arguments_of(callback: ExportableState) -> dict[str, Any] | None:
    try:
        state = state_of(callback)
    except AttributeError:  # its attributes are made in on_train_begin
        return None
    where = f"{type(callback).__name__}.state()['args']"
    return {key: pack(v, f"{where}[{key!r}]") for key, v in state.get("args", {}).items()}


def assign(callback: ExportableState, state: dict[str, Any], weights: Collection[Any]) -> None:
    """Make *callback* what `from_state(state)` would be, and leave its other attributes alone."""
    wanted = {key: pack(value, key) for key, value in state["args"].items()}
    stale = strict_json.differing(wanted, arguments_of(callback) or {})
    if _has_own_from_state(callback) or not stale.keys() <= vars(callback).keys():
        # Only the class knows which attributes the state stands for, so let it build one.
        values = _attributes_set_by(callback, state)
    else:
        values = {**{key: state["args"][key] for key in stale}, **state["attributes"]}
    current = vars(callback)
    refiller = Refiller([*weights, *(v for name, v in current.items() if name not in values)])
    for name, value in values.items():
        setattr(callback, name, refiller.refilled(current.get(name), value))


def stray_attributes(callback: ExportableState, state: dict[str, Any]) -> list[str]:
    """Name the exported "attributes" that assigning would not put back where they came from."""
    attributes = {} if _has_own_from_state(callback) else state.get("attributes", {})
    stray = [
        key
        for key, value in attributes.items()
        if not hasattr(callback, key)
        or (isinstance(value, dict) and kind_of(vars(callback).get(key)))
    ]
    return [
        f"{type(callback).__name__} exports {key!r}, but has no attribute of that name which holds "
        "that value, so a resume will not restore it. Give the callback state_dict() and "
        "load_state_dict() in place of ExportableState, or a property with a setter."
        for key in stray
    ]


def _has_own_from_state(callback: ExportableState) -> bool:
    owner = next(cls for cls in type(callback).__mro__ if "from_state" in vars(cls))
    return not is_exportable_base(owner)


def _attributes_set_by(callback: ExportableState, state: dict[str, Any]) -> dict[str, Any]:
    rebuilt = vars(type(callback).from_state(state))
    try:
        current = {"args": {}, "attributes": {}, **unpack(pack(callback.state(), "state"))}
    except AttributeError:  # its attributes are made in on_train_begin
        return rebuilt
    baseline = vars(type(callback).from_state(current))
    return {
        name: value
        for name, value in rebuilt.items()
        if name not in baseline or not _known_equal(value, baseline[name])
    }


def _known_equal(one: Any, other: Any) -> bool:
    try:
        return one is other or strict_json.encode(pack(one, "")) == strict_json.encode(
            pack(other, "")
        )
    except UnstorableError:
        return False

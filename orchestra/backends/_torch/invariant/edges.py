"""Makes a model add up its gradients alike, whether or not it is sharded.

FSDP sums what a unit gives to an input's gradient, before adding what other units give to it. A
view of each input does the same. Either way the unit gets a copy of a list or a dict that holds
such an input, so what it writes there is passed on to the caller's.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from orchestra.backends._torch.units import without_view


@contextmanager
def with_edges(units: Sequence[torch.nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for unit in units:
            edge = _Edge()
            for hook in (  # FSDP's own comes between the first two
                unit.register_forward_pre_hook(edge.enter, prepend=True, with_kwargs=True),
                unit.register_forward_pre_hook(edge.note_copies, with_kwargs=True),
                unit.register_forward_hook(edge.leave, always_call=True),
            ):
                stack.enter_context(hook)
        yield


class _Edge:
    def __init__(self) -> None:
        self._given: Any = None
        self._calls: list[list[tuple[Any, Any, dict[Any, Any]]]] = []
        """For each call under way: what was given, the unit's copy, and the items of that."""

    def enter(self, unit: Any, *inputs: Any) -> Any:
        self._calls.append([])
        self._given = inputs
        return _with_views(inputs) if torch.is_grad_enabled() else None

    def note_copies(self, unit: Any, *inputs: Any) -> None:
        given, self._given = self._given, None
        for pair in zip(given, inputs, strict=True):
            self._calls[-1] += _copies_inside(*pair)

    def leave(self, unit: Any, inputs: Any, output: Any) -> Any:
        copies = self._calls.pop() if self._calls else []  # an earlier hook may have raised
        originals = {id(own): given for given, own, _ in copies}
        for given, own, before in copies:
            if _ids(now := _items(own)) != _ids(before):
                _fill(given, {key: originals.get(id(each), each) for key, each in now.items()})
        return without_view(unit, inputs, output)


def _copies_inside(given: Any, own: Any) -> Iterator[tuple[Any, Any, dict[Any, Any]]]:
    items = _items(own)
    for key, each in _items(given).items():
        if key in items and items[key] is not each:
            yield each, items[key], _items(items[key])
            yield from _copies_inside(each, items[key])


def _with_views(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        has_gradient = value.requires_grad and value.layout == torch.strided
        return value.view_as(value) if has_gradient else value
    items = _items(value)
    viewed = {key: _with_views(each) for key, each in items.items()}
    if _ids(viewed) == _ids(items):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(viewed.values())
    _fill(own := copy.copy(value), viewed)
    return own


def _items(value: Any) -> dict[Any, Any]:
    """Those of the containers that FSDP looks into."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def _fill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        for key, value in items.items():
            container[key] = value
    else:
        for name, value in items.items():
            object.__setattr__(container, name, value)  # it may be frozen


def _ids(items: dict[Any, Any]) -> dict[Any, int]:
    return {key: id(value) for key, value in items.items()}

"""The two flags by which training lets a waiting map go on."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestra.codec.arrays import dense_bytes
from orchestra.codec.packing import pack, unpack
from orchestra.core import RunArguments, RunContext
from orchestra.errors import UnstorableError

RELEASED: Any = object()
"""What a wait returns once training has ended."""

_SAVED_OF_A_CONTEXT = ("cur_epoch_num", "cur_step_num", "epoch_num", "net_outputs")
_MOST_SAVED_BYTES = 4096


class Signals:
    """A signal, "step" or "epoch", stays raised until one wait consumes it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._raised: dict[str, Any] = {}
        self._is_released = False

    def raise_(self, kind: str, context: Any) -> None:
        with self._changed:
            self._raised[kind] = context
            self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify_all()

    def reset(self) -> None:
        with self._changed:
            self._raised, self._is_released = {}, False

    def wake(self) -> None:
        """Make every wait ask again whether it is cancelled."""
        with self._changed:
            self._changed.notify_all()

    def wait(self, kind: str, seconds: float, is_cancelled: Callable[[], bool]) -> Any:
        """Return the signal's context, or `RELEASED`. Raise TimeoutError if neither comes."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: kind in self._raised or self._is_released or is_cancelled(), seconds
            ):
                raise TimeoutError
            return RELEASED if self._is_released or is_cancelled() else self._raised.pop(kind)

    def state(self) -> dict[str, Any]:
        with self._changed:
            raised = {kind: _saved(context) for kind, context in self._raised.items()}
            return {"raised": raised, "released": self._is_released}

    def restore(self, state: dict[str, Any], live: RunContext | None) -> None:
        """A run passes one *live* context to all its hooks, so its signals get that again."""
        with self._changed:
            self._raised = {kind: _loaded(saved, live) for kind, saved in state["raised"].items()}
            self._is_released = state["released"]


def _saved(context: Any) -> dict[str, Any]:
    if not isinstance(context, RunContext):
        return {"object": _packed_if_small(context)}
    given = context.original_args()
    names = filter(given.__contains__, _SAVED_OF_A_CONTEXT)
    return {"run_context": {name: _packed_if_small(given[name]) for name in names}}


def _loaded(saved: dict[str, Any], live: RunContext | None) -> Any:
    if "object" in saved:
        return unpack(saved["object"])
    return live or RunContext(RunArguments(unpack(saved["run_context"])))


def _packed_if_small(value: Any) -> Any:
    with suppress(UnstorableError):
        if dense_bytes(value) <= _MOST_SAVED_BYTES:
            return pack(value, "a signal's context")
    return None

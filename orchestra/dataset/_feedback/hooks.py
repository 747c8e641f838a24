"""Calls the dataset callbacks of one iterator, and saves and restores what they remember."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from orchestra.codec.packing import pack, unpack
from orchestra.core import RunContext, is_exportable
from orchestra.dataset import config
from orchestra.dataset._feedback.callbacks import (
    HOOK_NAMES,
    DSCallback,
    DSRunContext,
    WaitedDSCallback,
    overrides,
    require_hooks,
)
from orchestra.dataset._feedback.signals import RELEASED
from orchestra.state import assign, state_of

_SYNC_HOOKS = {"ds_epoch_begin": "epoch", "ds_step_begin": "step"}


class HookFailed(Exception):
    """Carries what a hook raised past `on_error="skip"`, which is for bad rows."""

    def __init__(self, hook: str, error: Exception) -> None:
        super().__init__(hook)
        self.hook = hook
        self.error = error


class Cancelled(BaseException):
    """Another thread stopped the pipeline."""


class MapHooks:
    """The callbacks of one map, and its counters."""

    def __init__(self, callbacks: Sequence[DSCallback], *, skips_errors: bool) -> None:
        for callback in callbacks:
            require_hooks(callback)
        self.callbacks = callbacks
        self.place = DSRunContext(0, 0, 0)
        self.is_cancelled = False
        self._skips_errors = skips_errors
        self._calls = {name: list(_calls_of(callbacks, name)) for name in HOOK_NAMES}

    def around(self, call: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Return *call*, which makes one row, between the step hooks."""

        def hooked(argument: Any, rng: Any) -> Any:
            if self.is_cancelled:
                raise Cancelled
            epoch, in_epoch, step = self.place
            self.place = DSRunContext(epoch, in_epoch + 1, step + 1)
            self._fire_step("ds_step_begin")
            try:
                result = call(argument, rng)
            except Exception:
                if self._skips_errors:
                    self._fire_step("ds_step_end")
                raise
            self._fire_step("ds_step_end")
            return result

        return hooked

    def fire(self, name: str, place: DSRunContext | None = None, *, waits: bool = False) -> None:
        for callback, has_hook, syncs in self._calls[name]:
            self._call(callback, name, place or self.place, has_hook, syncs and waits)

    def _fire_step(self, name: str) -> None:
        place = self.place
        for callback, has_hook, syncs in self._calls[name]:
            if (place.cur_step_num_in_epoch - 1) % callback.step_size == 0:
                waits = syncs and place.cur_step_num > callback.step_size
                self._call(callback, name, place, has_hook, waits)

    def _call(
        self, callback: Any, name: str, place: DSRunContext, has_hook: bool, waits: bool
    ) -> None:
        running = name
        try:
            if waits and (signalled := self._wait(callback, name)) is not RELEASED:
                running = f"sync_{_SYNC_HOOKS[name]}_begin"
                getattr(callback, running)(signalled, place)
            if has_hook:
                running = name
                getattr(callback, name)(place)
        except Exception as error:
            raise HookFailed(f"{type(callback).__name__}.{running}", error) from error

    def _wait(self, callback: WaitedDSCallback, name: str) -> Any:
        kind, seconds = _SYNC_HOOKS[name], config.get_callback_timeout()
        try:
            signalled = callback._signals.wait(kind, seconds, lambda: self.is_cancelled)
        except TimeoutError:
            raise RuntimeError(
                f"{name} timed out after {seconds} second(s), waiting for {kind}_end. Give the "
                "same callback to the training call, and make its step_size the rows of one "
                "training step; or raise ds.config.set_callback_timeout()."
            ) from None
        if self.is_cancelled:
            raise Cancelled
        return signalled


class PipelineHooks:
    """The hooks of every map, in order from the source. All but `state` may raise `HookFailed`."""

    def __init__(self, maps: Iterable[MapHooks]) -> None:
        self._maps = list(maps)
        self._has_begun = self._has_ended = self._in_epoch = False

    def begin_epoch(self, index: int) -> None:
        self.end_epoch()
        self._begin()
        self._in_epoch = True
        for each in self._maps:
            is_first = each.place.cur_epoch_num == 0
            each.place = DSRunContext(index + 1, 0, each.place.cur_step_num)
            each.fire("ds_epoch_begin", waits=not is_first)

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self._fire("ds_epoch_end")

    def end(self) -> None:
        if self._has_begun and not self._has_ended:
            self._has_ended = True
            self._fire("ds_end")

    def cancel(self) -> None:
        """From any thread: end the waits, and the request under way at its next row."""
        for each in self._maps:
            each.is_cancelled = True
        for callback in self._callbacks():
            if isinstance(callback, WaitedDSCallback):
                callback._signals.wake()

    def state(self) -> dict[str, Any]:
        return {
            "in_epoch": self._in_epoch,
            "places": [list(each.place) for each in self._maps],
            "callbacks": [_saved(each, self._has_begun) for each in self._callbacks()],
        }

    def resume(self, state: dict[str, Any]) -> None:
        """Take on the saved counters, and repeat the begin hooks, without their waits."""
        for each, place in zip(self._maps, state["places"], strict=False):
            each.place, each.is_cancelled = DSRunContext(*place), False
        had_begun = any(each.place.cur_epoch_num for each in self._maps)
        # A state from before ds_begin undoes what that did, so it has to fire again.
        if self._has_ended or not had_begun:
            self._has_begun = self._has_ended = False
        self._in_epoch = state["in_epoch"]
        if had_begun:
            self._begin()
        for each in self._maps if self._in_epoch else ():
            epoch, in_epoch, step = each.place
            each.fire("ds_epoch_begin", DSRunContext(epoch, 0, step - in_epoch))

    def restore_callbacks(self, state: dict[str, Any], live: RunContext | None) -> None:
        """Pair each callback with the next saved one of its class."""
        unpaired = list(state["callbacks"])
        for callback in self._callbacks():
            saved: dict[str, Any] = next(
                (s for s in unpaired if s["class"] == type(callback).__name__), {}
            )
            if saved:
                unpaired.remove(saved)
            if "exported" in saved and is_exportable(callback):
                assign(callback, {"args": {}, "attributes": {}, **unpack(saved["exported"])}, ())
            if "signals" in saved and isinstance(callback, WaitedDSCallback):
                callback._signals.restore(saved["signals"], live)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._fire("ds_begin", DSRunContext(0, 0, 0))

    def _fire(self, name: str, place: DSRunContext | None = None) -> None:
        for each in self._maps:
            each.fire(name, place)

    def _callbacks(self) -> list[DSCallback]:
        return list({id(c): c for each in self._maps for c in each.callbacks}.values())


def _calls_of(
    callbacks: Sequence[DSCallback], name: str
) -> Iterator[tuple[DSCallback, bool, bool]]:
    """Yield each callback that has something to do, whether it has the hook, and if it waits."""
    for callback in callbacks:
        syncs = name in _SYNC_HOOKS and overrides(callback, f"sync_{_SYNC_HOOKS[name]}_begin")
        if (has_hook := overrides(callback, name)) or syncs:
            yield callback, has_hook, syncs


def _saved(callback: DSCallback, has_begun: bool) -> dict[str, Any]:
    saved: dict[str, Any] = {"class": type(callback).__name__}
    if is_exportable(callback):
        try:
            saved["exported"] = pack(state_of(callback), f"{saved['class']}.state()")
        except AttributeError:
            if has_begun:  # before that, a begin hook may have yet to make its attributes
                raise
    if isinstance(callback, WaitedDSCallback):
        saved["signals"] = callback._signals.state()
    return saved

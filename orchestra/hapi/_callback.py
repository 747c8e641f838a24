"""`Callback`, the base of Paddle-style callbacks, and `CallbackList`, which calls them."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from orchestra.core import warn_of_dead_hooks

Logs = dict[str, Any]


def overridable(hook: Callable[..., None]) -> Callable[..., None]:
    """Let type checkers pass an override that requires its *logs*, which a `Model` always gives."""
    return hook


class Callback:
    """Watches `Model.fit`, `evaluate` and `predict`. Override the hooks that you need.

    Epochs and steps count from 0, and steps restart with each pass over the data. Each
    `on_test_*` hook may be spelt `on_predict_*` instead.
    """

    model: Any = None

    # Made on first use, so that a subclass need not call super().__init__() to have its own.
    @cached_property
    def params(self) -> dict[str, Any]:
        """The run's `batch_size`, `epochs`, `steps`, `verbose` and `metrics` (their names)."""
        return {}

    def set_params(self, params: dict[str, Any]) -> None:
        """Keep the settings of the call, such as `epochs` and `steps`, as `self.params`."""
        self.params = params

    def set_model(self, model: Any) -> None:
        """Keep the `Model` as `self.model`."""
        self.model = model

    @overridable
    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Training is about to start."""

    @overridable
    def on_train_end(self, logs: Logs | None = None) -> None:
        """Training is over. *logs* are those of the last training batch."""

    @overridable
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """An epoch is about to start."""

    @overridable
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """An epoch is over, and any evaluation follows. *logs* are those of its last batch."""

    @overridable
    def on_train_batch_begin(self, step: int, logs: Logs | None = None) -> None:
        """A batch is about to be trained on."""

    @overridable
    def on_train_batch_end(self, step: int, logs: Logs | None = None) -> None:
        """The update is done. *logs* has `loss` (a list), each metric, `batch_size` and `step`."""

    @overridable
    def on_eval_begin(self, logs: Logs | None = None) -> None:
        """An evaluation is about to start. *logs* has `steps` and `metrics` (their names)."""

    @overridable
    def on_eval_end(self, logs: Logs | None = None) -> None:
        """An evaluation is over. *logs* are those of its last batch."""

    @overridable
    def on_eval_batch_begin(self, step: int, logs: Logs | None = None) -> None:
        """A batch is about to be evaluated."""

    @overridable
    def on_eval_batch_end(self, step: int, logs: Logs | None = None) -> None:
        """A batch is evaluated. *logs* has the same keys as in training."""

    @overridable
    def on_test_begin(self, logs: Logs | None = None) -> None:
        """A prediction is about to start. *logs* has `steps`."""
        _call_if_defined(self, "on_predict_begin", logs)

    @overridable
    def on_test_end(self, logs: Logs | None = None) -> None:
        """A prediction is over. *logs* are those of its last batch."""
        _call_if_defined(self, "on_predict_end", logs)

    @overridable
    def on_test_batch_begin(self, step: int, logs: Logs | None = None) -> None:
        """A batch is about to be predicted."""
        _call_if_defined(self, "on_predict_batch_begin", step, logs)

    @overridable
    def on_test_batch_end(self, step: int, logs: Logs | None = None) -> None:
        """A batch is predicted. *logs* has `batch_size` and `step`."""
        _call_if_defined(self, "on_predict_batch_end", step, logs)


HOOK_NAMES = (
    *(name for name in vars(Callback) if name.startswith("on_")),
    *(name.replace("test", "predict") for name in vars(Callback) if name.startswith("on_test_")),
)


class CallbackList:
    """Passes each call on to its callbacks, in order. A *mode* is "train", "eval" or "test"."""

    def __init__(self, callbacks: Iterable[Callback] | None = None) -> None:
        self.callbacks = [] if callbacks is None else list(callbacks)
        for callback in self.callbacks:
            warn_of_dead_hooks(callback, HOOK_NAMES)
        self.params: dict[str, Any] = {}
        self.model: Any = None

    def __iter__(self) -> Iterator[Callback]:
        return iter(self.callbacks)

    def append(self, callback: Callback) -> None:
        """Add *callback* at the end, and give it any model and params that the others got."""
        warn_of_dead_hooks(callback, HOOK_NAMES)
        if self.model is not None:
            callback.set_model(self.model)
        if self.params:
            callback.set_params(self.params)
        self.callbacks.append(callback)

    def set_params(self, params: dict[str, Any]) -> None:
        """Give each callback the settings of the call."""
        self.params = params
        self._call("set_params", params)

    def set_model(self, model: Any) -> None:
        """Give each callback the `Model`."""
        self.model = model
        self._call("set_model", model)

    def on_begin(self, mode: str, logs: Logs | None = None) -> None:
        """Call each `on_<mode>_begin`."""
        self._call(_hook(mode, "begin"), logs)

    def on_end(self, mode: str, logs: Logs | None = None) -> None:
        """Call each `on_<mode>_end`."""
        self._call(_hook(mode, "end"), logs)

    def on_epoch_begin(self, epoch: int | None = None, logs: Logs | None = None) -> None:
        """Call each `on_epoch_begin`."""
        self._call("on_epoch_begin", epoch, logs)

    def on_epoch_end(self, epoch: int | None = None, logs: Logs | None = None) -> None:
        """Call each `on_epoch_end`."""
        self._call("on_epoch_end", epoch, logs)

    def on_batch_begin(self, mode: str, step: int | None = None, logs: Logs | None = None) -> None:
        """Call each `on_<mode>_batch_begin`."""
        self._call(_hook(mode, "batch_begin"), step, logs)

    def on_batch_end(self, mode: str, step: int | None = None, logs: Logs | None = None) -> None:
        """Call each `on_<mode>_batch_end`."""
        self._call(_hook(mode, "batch_end"), step, logs)

    def _call(self, method: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, method)(*args)


def is_local_rank_zero() -> bool:
    """Tell whether this is the one process on its machine that prints and saves."""
    return int(os.environ.get("LOCAL_RANK") or 0) == 0


def _hook(mode: str, event: str) -> str:
    if mode not in ("train", "eval", "test"):
        raise AssertionError(f"mode should be train, eval or test, but got {mode!r}.")
    return f"on_{mode}_{event}"


def _call_if_defined(callback: Callback, method: str, *args: Any) -> None:
    if (hook := getattr(callback, method, None)) is not None:
        hook(*args)

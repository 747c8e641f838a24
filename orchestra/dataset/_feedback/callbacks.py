"""`DSCallback` and `WaitedDSCallback`."""

from typing import Any, NamedTuple, Self

from orchestra.core import RunCallback, warn_of_dead_hooks
from orchestra.dataset._feedback.signals import Signals
from orchestra.support import checks

HOOK_NAMES = (
    "ds_begin",
    "ds_epoch_begin",
    "ds_step_begin",
    "ds_step_end",
    "ds_epoch_end",
    "ds_end",
)


class DSRunContext(NamedTuple):
    """Where a map stands. A step is one row through it; epochs and steps count from 1."""

    cur_epoch_num: int
    cur_step_num_in_epoch: int
    cur_step_num: int


class DSCallback:
    """Hooks around the rows of a `map(callbacks=...)`, which then runs on the consumer's thread.

    The step hooks fire for the steps 1, 1 + *step_size*, and so on, of each epoch.
    """

    step_size = 1

    def __init__(self, step_size: int = 1) -> None:
        self.step_size = checks.whole("step_size", step_size, 1)

    def ds_begin(self, ds_run_context: DSRunContext) -> None:
        """An iterator is asked for its first row, or is resumed."""

    def ds_epoch_begin(self, ds_run_context: DSRunContext) -> None:
        """An epoch begins, or goes on after a resume."""

    def ds_step_begin(self, ds_run_context: DSRunContext) -> None:
        """The map's operations are about to see a row."""

    def ds_step_end(self, ds_run_context: DSRunContext) -> None:
        """They have finished it."""

    def ds_epoch_end(self, ds_run_context: DSRunContext) -> None:
        """An epoch is over."""

    def ds_end(self, ds_run_context: DSRunContext) -> None:
        """The iterator has finished its last epoch, or is stopped."""


class WaitedDSCallback(DSCallback, RunCallback):
    """Makes a map wait for training. Give the same object to `map` and to the training call.

    Override one of the two `sync_` hooks, or both. *step_size* should be the number of rows that
    the map makes for one training step.
    """

    # A slot keeps the signals out of vars(), and so out of copies and exported state.
    __slots__ = ("_signals",)
    _signals: Signals

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        instance = super().__new__(cls)  # a subclass need not call __init__
        object.__setattr__(instance, "_signals", Signals())
        return instance

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def sync_epoch_begin(self, train_run_context: Any, ds_run_context: DSRunContext) -> None:
        """Training has ended an epoch, and the map is about to begin the next."""

    def sync_step_begin(self, train_run_context: Any, ds_run_context: DSRunContext) -> None:
        """Training has ended a step, and the map is about to make the next one's first row."""

    def begin(self, run_context: Any) -> None:
        self._signals.reset()

    def step_end(self, run_context: Any) -> None:
        self._signals.raise_("step", run_context)

    def epoch_end(self, run_context: Any) -> None:
        self._signals.raise_("epoch", run_context)

    def end(self, run_context: Any) -> None:
        self._signals.release()


def overrides(callback: DSCallback, name: str) -> bool:
    """Tell whether it has a hook of its own. The `sync_` ones count only for a waited callback."""
    if name.startswith("sync_") and not isinstance(callback, WaitedDSCallback):
        return False
    hook = getattr(callback, name)
    return getattr(hook, "__func__", hook) is not getattr(WaitedDSCallback, name)


def checked_callbacks(given: Any) -> tuple[DSCallback, ...]:
    """Return the argument `callbacks` of a map as a tuple."""
    if given is None:
        return ()
    if isinstance(given, list | tuple):
        return tuple(_checked(f"callbacks[{index}]", each) for index, each in enumerate(given))
    return (_checked("callbacks", given),)


def require_hooks(callback: DSCallback) -> None:
    is_waited = isinstance(callback, WaitedDSCallback)
    names = ("sync_epoch_begin", "sync_step_begin") if is_waited else HOOK_NAMES
    if not any(overrides(callback, name) for name in names):
        raise AttributeError(
            "Provided Callback class did not override any of the 6 callback methods. "
            f"Give {type(callback).__name__} one of {', '.join(names)}."
        )


def _checked(argument: str, callback: object) -> DSCallback:
    if not isinstance(callback, DSCallback):
        raise TypeError(
            f"Argument {argument} with value {callback!r:.80} is not of type DSCallback. "
            "Give an instance of a subclass of orchestra.dataset.DSCallback."
        )
    checks.whole("step_size", callback.step_size, 1)
    is_waited = isinstance(callback, WaitedDSCallback)
    warn_of_dead_hooks(callback, HOOK_NAMES + ("sync_epoch_begin", "sync_step_begin") * is_waited)
    return callback

"""`RunCallback` and `RunContext`: MindSpore's style of callback."""

from typing import Any

from orchestra.support import checks


class RunContext:
    """What the hooks of a `RunCallback` get: the run's counters, and a way to stop it."""

    def __init__(self, original_args: dict[str, Any]) -> None:
        if not isinstance(original_args, dict):
            raise TypeError(f"original_args must be a dict, but got {original_args!r:.80}.")
        self._original_args = original_args
        self._stop_requested = False

    def original_args(self) -> Any:
        """Return the dict. The one of a run is live, and also reads by attribute."""
        return self._original_args

    def request_stop(self) -> None:
        """End training after this step or epoch. `epoch_end` and `end` still fire."""
        self._stop_requested = True

    def get_stop_requested(self) -> bool:
        """Tell whether `request_stop` was called."""
        return self._stop_requested


class RunArguments(dict[str, Any]):
    """A dict whose keys are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            hint = checks.suggestion(name, self)
            raise AttributeError(f"The run context has no {name!r}.{hint}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class RunCallback:
    """Override either spelling of a hook. The loop calls the long one, which calls the short."""

    def begin(self, run_context: RunContext) -> None:
        """Training begins, or goes on after a resume."""

    def epoch_begin(self, run_context: RunContext) -> None:
        """An epoch begins, or goes on after a resume."""

    def step_begin(self, run_context: RunContext) -> None:
        """The step's row is fetched."""

    def step_end(self, run_context: RunContext) -> None:
        """The step is complete."""

    def epoch_end(self, run_context: RunContext) -> None:
        """An epoch is over, also if it was stopped."""

    def end(self, run_context: RunContext) -> None:
        """Training is over."""

    def on_train_begin(self, run_context: RunContext) -> None:
        """The long spelling of `begin`."""
        self.begin(run_context)

    def on_train_epoch_begin(self, run_context: RunContext) -> None:
        """The long spelling of `epoch_begin`."""
        self.epoch_begin(run_context)

    def on_train_step_begin(self, run_context: RunContext) -> None:
        """The long spelling of `step_begin`."""
        self.step_begin(run_context)

    def on_train_step_end(self, run_context: RunContext) -> None:
        """The long spelling of `step_end`."""
        self.step_end(run_context)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        """The long spelling of `epoch_end`."""
        self.epoch_end(run_context)

    def on_train_end(self, run_context: RunContext) -> None:
        """The long spelling of `end`."""
        self.end(run_context)


RUN_HOOKS = tuple(name for name in vars(RunCallback) if not name.startswith("_"))

"""What every tracker does: it follows the log history, and never disturbs training."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from orchestra.callbacks import Guard, TrainerCallback
from orchestra.core import TrainerControl, TrainerState, TrainingArguments
from orchestra.integrations._points import Rows, rows_of
from orchestra.journal import survey
from orchestra.rng import global_rng
from orchestra.support import logger, require, sandbox


@attrs.frozen
class TrackedRun:
    id: str
    folder: Path
    args: TrainingArguments
    state: TrainerState

    def rows(self) -> Rows:
        return rows_of(self.state.log_history)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that may be shown to others. A subclass may have added secrets."""
        secret = ("token", "password", "secret", "api_key")
        return {name: v for name, v in self.args.to_dict().items() if not name.endswith(secret)}


class Tracker(TrainerCallback, ABC):
    """A view of the log history. It exports no state, since each attempt starts from that history.

    A failure is one warning, and ends the tracker's work until the next `train()`.
    """

    _shows_history = True
    _is_service = False
    """Whether it writes outside the run's folder."""
    _run: TrackedRun

    def __init__(self) -> None:
        # The handler guards only what `report_to` names.
        self._guard = Guard()
        self._guard.trackers.append(self)
        self._followed: TrainerState | None = None
        self._is_reporting = False
        self._entries_seen = 0

    @abstractmethod
    def _open(self) -> None:
        """Show all of the run's history, whatever earlier attempts have left."""

    @abstractmethod
    def _add(self, rows: Rows) -> None:
        """Show the newest rows, before returning. Some of their values may be shown already."""

    def _end(self) -> None:
        """Note that training is over. Rows may still follow, from `evaluate()` and `log()`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._guard.forgive()
        self._harmlessly(lambda: self._follow(args, state, is_training=True))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state is not self._followed:
            self._harmlessly(lambda: self._follow(args, state, is_training=False))
        elif self._is_reporting:
            self._harmlessly(self._catch_up)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._is_reporting:
            self._harmlessly(self._catch_up)
            self._harmlessly(self._end)

    def _require(self, module: str, *, extra: str) -> Any:
        with _generators_kept():
            return require(module, extra=extra, needed_by=f'The tracker "{extra}"')

    def _harmlessly(self, work: Callable[[], None]) -> None:
        with _generators_kept():
            self._guard.around(self, work)()

    def _follow(self, args: TrainingArguments, state: TrainerState, *, is_training: bool) -> None:
        self._followed, self._is_reporting = state, False
        if not state.is_world_process_zero or (self._is_service and sandbox.is_on):
            return
        folder = Path(args.output_dir).absolute()
        journaled = survey.run_id(folder)
        if journaled and not is_training:
            logger.info(
                f"{type(self).__name__} leaves out what is logged before train(), since that is "
                f"no part of the run in {folder}."
            )
            return
        self._run = TrackedRun(journaled or secrets.token_hex(8), folder, args, state)
        self._entries_seen, self._is_reporting = len(state.log_history), True
        self._open()
        if not is_training:
            self._end()

    def _catch_up(self) -> None:
        history = self._run.state.log_history
        # The last one is read again, since a later callback's on_log may have added to it.
        start = max(min(self._entries_seen, len(history)) - 1, 0)
        self._entries_seen = len(history)
        self._add(rows_of(history[start:]))


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Undo a library's draws, such as the jitter of a retry, which would shift the model's."""
    before = global_rng.capture()
    try:
        yield
    finally:
        global_rng.restore(before)

"""Speaks up when a stage drops row after row of an input that may never end."""

from time import monotonic

from orchestra.dataset import config
from orchestra.dataset._context import Context
from orchestra.dataset._plan import Node
from orchestra.errors import PipelineError
from orchestra.support import OF_THIS_RANK, logger

_WARN_OF_REPEAT_SECONDS = 5
_WARN_OF_STREAM_SECONDS = 15
_MOST_SECONDS_A_READ = 1.0
_TURNS_AROUND_A_WHOLE_PASS = 2


class Drought:
    """A draw or a knob may yet let a row through, so only the time for one row can end it."""

    def __init__(self, title: str, node: Node, context: Context) -> None:
        self._title, self._context = title, context
        self._is_endless = node.is_endless()
        self._has_stream = any(each.may_never_end() for each in node.walk())
        self._has_warned = False
        self._seconds = self._latest = 0.0
        self._first_turn = 0
        self._since: int | None = None

    def note(self, rows_read: int, *, has_rows: bool) -> None:
        """Note that the stage has read on, to that many rows in its pass."""
        if has_rows or not (self._is_endless or self._has_stream):
            self._since = None
            return
        before, self._latest = self._latest, monotonic()
        if self._since is None:
            self._since, self._seconds, self._first_turn = rows_read, 0.0, self._context.turns
            return
        # A long gap may be a suspended job.
        self._seconds += min(self._latest - before, _MOST_SECONDS_A_READ)
        turns, timeout = self._context.turns - self._first_turn, config.get_worker_timeout()
        has_seen_all = self._is_endless and turns >= _TURNS_AROUND_A_WHOLE_PASS
        patience = _WARN_OF_REPEAT_SECONDS if has_seen_all else _WARN_OF_STREAM_SECONDS
        if self._seconds < min(patience, timeout / 2) or not (has_seen_all or self._has_stream):
            return
        found = f"{self._title} has given nothing for {rows_read - self._since:,} rows on end"
        if not has_seen_all:
            self._warn(f"{found}. If its stream has no end, it may never give a row: check it.")
            return
        found += f", among them {turns - 1:,} whole pass(es) of an endless repeat()"
        if self._seconds >= timeout:
            raise PipelineError(
                f"{found}, in {timeout:g} s. Mend it or the data, so that some row is kept. If "
                "rows can be that rare, raise the limit with ds.config.set_worker_timeout(seconds)."
            )
        self._warn(f"{found}, so it may never give a row. It fails after {timeout:g} s of this.")

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(text, extra=OF_THIS_RANK)

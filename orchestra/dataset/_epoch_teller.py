"""Gives each pass's number to whatever takes an epoch inside a source, unless the user does."""

from typing import Any, Literal, NamedTuple

import attrs

from orchestra.dataset._epoch_takers import (
    Calls,
    calls_of,
    end_persistent_workers,
    engine_at_work,
    number_shown_by,
    takers_in,
)
from orchestra.support import logger

Telling = Literal["source", "all", "own loop"]
"""With "source", only the source itself is told, whatever the user sets: as in format 1, and in an
evaluation, whose loader may share its dataset with the training's. In an "own loop", the user's
code has run before the engine first sees the source, and in a resume, before the state is loaded.
"""


@attrs.define
class _Count:
    """An object's *number* in a pass. If it is not the user's, it rises with the passes."""

    number: Any
    pass_index: int
    is_users: bool

    def at(self, pass_index: int) -> Any:
        return self.number if self.is_users else self.number + pass_index - self.pass_index


class _News(NamedTuple):
    """A number of the user's that no pass has begun with yet."""

    number: Any
    is_lasting: bool
    """One from before the iterator was made only says where to count on from."""


class EpochTeller:
    def __init__(self, source: Any, telling: Telling, *, is_frozen: bool = False) -> None:
        """A frozen source has to give the same rows in every pass, so it is always told 0."""
        self._source, self._telling, self._is_frozen = source, telling, is_frozen
        self._takers: dict[str, Any] = {}
        self._counts: dict[str, _Count] = {}
        self._news: dict[str, _News] = {}
        self._heard: dict[Calls, int] = {}
        self._pass: int | None = None
        """The latest for which the news were taken up."""
        self._waiting: dict[str, _News] = {}
        self._spares_users = False
        """These two are for the time of a restore."""
        self._warned: set[str] = set()
        self._find()

    @property
    def has_takers(self) -> bool:
        return bool(self._takers)

    @property
    def has_inner_takers(self) -> bool:
        return any(self._takers)

    def tell(self, pass_index: int) -> None:
        """Call it before the pass is read."""
        self._find()
        self._pass, is_new = pass_index, pass_index != self._pass
        if is_new and self.has_inner_takers:
            end_persistent_workers(self._source)
        with engine_at_work() as reached:
            for path, taker in self._takers.items():
                if self._telling == "source" or self._is_frozen:
                    taker.set_epoch(0 if self._is_frozen else pass_index)
                    continue
                if is_new or path not in self._counts:
                    self._take_up_news(path, pass_index)
                count = self._counts[path]
                # A wrapper that has passed a number on knows best which.
                if not (self._has_users(taker, count) if count.is_users else id(taker) in reached):
                    taker.set_epoch(count.at(pass_index))

    def tell_made(self, pass_index: int, made: Any) -> None:
        """Tell what a function has returned, if that is new and the function has not told it."""
        known = set(map(id, self._takers.values()))
        with engine_at_work() as reached:
            for taker in () if self._telling == "source" else takers_in(made).values():
                if not (id(taker) in known | reached or calls_of(taker).is_latest_users):
                    taker.set_epoch(0 if self._is_frozen else pass_index)

    def state(self) -> dict[str, Any]:
        """It is empty if this teller does nothing that format 1 did not."""
        self._listen()
        is_plain = all(each.at(0) == 0 and not each.is_users for each in self._counts.values())
        if is_plain and not (self._news or self.has_inner_takers):
            return {}
        counts = {path: list(attrs.astuple(each)) for path, each in self._counts.items()}
        news = {path: list(each) for path, each in self._news.items()}
        return {"pass": self._pass, "counts": counts, "news": news}

    def load(self, state: dict[str, Any], *, in_epoch: bool) -> None:
        """Call it before the cursors are restored, and `go_on` after that."""
        self._listen()
        self._pass = state.get("pass")
        self._counts = {path: _Count(*each) for path, each in state.get("counts", {}).items()}
        self._waiting = {path: _News(*each) for path, each in state.get("news", {}).items()}
        # There, the user may just have set the number of the epoch that is about to begin.
        self._spares_users = self._telling == "own loop" and not in_epoch
        for path, taker in self._takers.items() if self._spares_users else ():
            is_users = path in self._news or (path in self._counts and self._counts[path].is_users)
            if is_users and (number := calls_of(taker).number) is not None:
                self._waiting.setdefault(path, _News(number, is_lasting=True))
        self._news = {}

    def undo_calls(self) -> None:
        """Give the pass's number again to those that have had another of the user's since."""
        with engine_at_work():
            for path, taker in self._takers.items():
                count, calls = self._counts.get(path), calls_of(taker)
                if count and calls.is_latest_users and calls.number != count.at(self._pass or 0):
                    taker.set_epoch(count.at(self._pass or 0))

    def go_on(self) -> None:
        self._news, self._spares_users = self._waiting, False
        with engine_at_work():
            for path, taker in self._takers.items():
                if path in self._news and calls_of(taker).number != self._news[path].number:
                    taker.set_epoch(self._news[path].number)

    def _find(self) -> None:
        if self._telling != "source":
            self._takers = takers_in(self._source)
        elif hasattr(self._source, "set_epoch"):
            self._takers = {"": self._source}
        self._listen()

    def _listen(self) -> None:
        if self._telling == "source" or self._is_frozen:
            return
        heard, self._heard = self._heard, {}
        for path, taker in self._takers.items():
            calls = calls_of(taker)
            self._heard[calls] = calls.users_count
            if calls.users_count != heard[calls] if calls in heard else calls.is_latest_users:
                is_lasting = calls in heard or self._telling == "own loop"
                self._news[path] = _News(calls.users_number, is_lasting)

    def _has_users(self, taker: Any, count: _Count) -> bool:
        if (number := calls_of(taker).number) is None:  # it does not show what it was told
            return self._telling == "own loop"
        return self._spares_users or bool(number == count.number)

    def _take_up_news(self, path: str, pass_index: int) -> None:
        taker, count = self._takers[path], self._counts.get(path)
        if (news := self._news.pop(path, None)) is None:
            self._counts[path] = count or _Count(pass_index, pass_index, is_users=False)
            if count and count.is_users and calls_of(taker).number is not None:
                self._warn(
                    taker,
                    f"keeps your number {count.number} for another pass, so its order may repeat. "
                    "Call its set_epoch before every epoch, or leave that to Orchestra.",
                )
            return
        # The number that it would have got anyway is no sign that the user wants others.
        is_users = news.is_lasting and (news.number != pass_index or bool(count and count.is_users))
        self._counts[path] = _Count(news.number, pass_index, is_users)
        is_first = count and not count.is_users and count.at(pass_index) != news.number
        if is_first and self._telling == "own loop" and not number_shown_by(taker):
            self._warn(
                taker,
                f"has your number {news.number}, which Orchestra cannot see in the first epoch of "
                "a run or of a resume, and replaces there. Keep it in the attribute `epoch`, and "
                "give 0 only to the first epoch.",
            )

    def _warn(self, taker: Any, text: str) -> None:
        if (name := type(taker).__name__) not in self._warned:
            self._warned.add(name)
            logger.warning(f"{name} {text}")

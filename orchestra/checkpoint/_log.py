"""The log history as text. Each checkpoint has all of it, so only what is new gets encoded."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from orchestra.codec import exact, strict_json, to_plain
from orchestra.core import state_json

_ENTRIES_A_PIECE = 128
_LOG = "log_history"


class _Piece(NamedTuple):
    digest: int | None
    strict: bytes
    """The entries as `resume.json` has them, without the list's brackets."""
    indented: bytes
    """Likewise for `trainer_state.json`."""


@attrs.frozen
class EncodedLog:
    _pieces: tuple[_Piece, ...] = ()

    def updated(self, history: list[Any]) -> "EncodedLog":
        """Return that of *history*. A callback may edit any entry, so each is known by content."""
        known = {piece.digest: piece for piece in self._pieces}
        known.pop(None, None)
        digested = ((exact.digest(entries), entries) for entries in _cut(history))
        return EncodedLog(tuple(known.get(each[0]) or _encoded(*each) for each in digested))

    def entries(self) -> list[Any]:
        """Return a new copy of the history."""
        return [each for p in self._pieces for each in strict_json.decode(b"[%b]" % p.strict)]

    def holds(self, history: Any) -> bool:
        """Tell whether *history* is still what `entries` gave."""
        with suppress(TypeError):
            return [p.strict for p in self.updated(history)._pieces] == [
                p.strict for p in self._pieces
            ]
        return False

    def in_record(self, record: dict[str, Any]) -> list[bytes]:
        """Return the text of `resume.json`, in parts."""
        mark, fold = secrets.token_hex(16), record["fold"]
        marked = {**record, "fold": {**fold, "state": {**fold["state"], _LOG: [mark]}}}
        before, after = strict_json.encode(marked).split(f'"{mark}"'.encode())
        return [before, *_between(b",", [piece.strict for piece in self._pieces]), after]

    def in_state(self, state: dict[str, Any]) -> list[bytes]:
        """Return the text of `trainer_state.json`, in parts."""
        if not self._pieces:
            return [state_json({**state, _LOG: []}).encode()]
        mark = secrets.token_hex(16)
        before, after = state_json({**state, _LOG: [mark]}).encode().split(f'    "{mark}"'.encode())
        return [before, *_between(b",\n", [piece.indented for piece in self._pieces]), after]


def _cut(history: list[Any]) -> Iterator[list[Any]]:
    starts = range(0, len(history), _ENTRIES_A_PIECE)
    return (history[start : start + _ENTRIES_A_PIECE] for start in starts)


def _encoded(digest: int | None, entries: list[Any]) -> _Piece:
    plain = to_plain(entries, "state.log_history", is_new=False)
    listed = json.dumps(plain, indent=2, sort_keys=True)[2:-2]
    indented = "  " + listed.replace("\n", "\n  ")
    return _Piece(digest, strict_json.encode(plain)[1:-1], indented.encode())


def _between(separator: bytes, texts: list[bytes]) -> list[bytes]:
    return [part for text in texts for part in (separator, text)][1:]

"""Gives the code that a resume runs again the same random draws as it had the first time.

An epoch may begin with `order = torch.randperm(n)`, for one, and the rest of it depends on that.
"""

from typing import Any

from orchestra.codec.arrays import fingerprint
from orchestra.rng import generators, global_rng

_GLOBAL = "global"
_LOOP = "the loop under way"
_STRETCHES_KEPT = 16


class RepeatedDraws:
    """A *stretch* is the code from the start of a block, or the end of a loop, to the next loop."""

    def __init__(self, own: dict[str, Any]) -> None:
        self._own = own
        """The generators among the parts."""
        self._starts: dict[str, dict[str, Any]] = {}
        """For each stretch, the states from which it drew."""
        self._under_way: tuple[str, dict[str, Any]] | None = None
        self.is_catching_up = False

    def begin(self, stretch: str) -> None:
        if self.is_catching_up:
            self._rewind(stretch)
        else:
            self._under_way = stretch, {_GLOBAL: global_rng.capture(), **self._own_states()}

    def end(self) -> None:
        if self._under_way:
            (stretch, before), self._under_way = self._under_way, None
            now = {_GLOBAL: global_rng.capture(), **self._own_states()}
            if drawn := {n: s for n, s in before.items() if fingerprint(s) != fingerprint(now[n])}:
                self._starts[stretch] = drawn
            # A script may have a loop for each episode. Its start and the latest ones will do.
            for old in [name for name in self._starts if "after" in name][:-_STRETCHES_KEPT]:
                del self._starts[old]

    def begin_loop(self) -> None:
        """Data that is replayed may draw from a generator among the parts."""
        if self.is_catching_up:
            self._rewind(_LOOP)
        else:
            self._starts[_LOOP] = self._own_states()

    def forget(self, prefix: str) -> None:
        self._starts = {k: v for k, v in self._starts.items() if not k.startswith(prefix)}

    def state(self) -> dict[str, dict[str, Any]]:
        return self._starts

    def restore(self, state: dict[str, dict[str, Any]]) -> None:
        self._starts, self.is_catching_up = state, True

    def _own_states(self) -> dict[str, Any]:
        return {path: generators.state_of(each) for path, each in self._own.items()}

    def _rewind(self, stretch: str) -> None:
        for name, state in self._starts.get(stretch, {}).items():
            if name == _GLOBAL:
                global_rng.restore(state)
            else:
                generators.restore(self._own[name], state)

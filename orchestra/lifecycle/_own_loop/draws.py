"""Gives the code that a resume runs again the same random draws as it had the first time.

An epoch may begin with `order = torch.randperm(n)`, for one, and the rest of it depends on that.
"""

from typing import Any

from orchestra.codec.arrays import fingerprint
from orchestra.lifecycle._own_loop.orders import Orders
from orchestra.rng import generators, global_rng
from orchestra.support import logger

_GLOBAL = "global"
_LOOP = "the loop under way"
_STRETCHES_KEPT = 16


class RepeatedDraws:
    """A *stretch* is the code from the start of a block, or the end of a loop, to the next loop."""

    def __init__(self, own: dict[str, Any], orders: Orders) -> None:
        self._orders = orders
        self._own = own
        """The generators among the parts."""
        self._starts: dict[str, dict[str, Any]] = {}
        """For each stretch, the states from which it drew."""
        self._ends: dict[str, dict[str, str]] = {}
        """For each loop under way, digests of the states in which the script came to it."""
        self._under_way: tuple[str, dict[str, Any]] | None = None
        self.is_catching_up = False

    def begin(self, stretch: str) -> None:
        if self.is_catching_up:
            self._rewind(stretch)
            self._orders.rewind(stretch)
        else:
            self._orders.begin()
        self._under_way = stretch, self._states()

    def end(self, at_loop: str | None = None) -> None:
        """A repeat that comes *at_loop* in another state than before cannot have drawn the same."""
        if not (self._under_way or at_loop):
            return
        (stretch, before), self._under_way = self._under_way or ("", {}), None
        now = {name: fingerprint(state) for name, state in self._states().items()}
        drawn = {name: state for name, state in before.items() if fingerprint(state) != now[name]}
        if self.is_catching_up:
            if any(now[name] != self._ends.get(at_loop or "", now).get(name) for name in drawn):
                logger.warning(
                    "The code before the loop has run again, and drew other random numbers than "
                    "the first time. If the steps use what it made, this resume is not exact: "
                    "keep that among the parts."
                )
            return
        self._orders.end(stretch)
        if at_loop:
            self._ends[at_loop] = now
        if drawn:
            self._starts[stretch] = drawn
        # A script may have a loop for each episode. The first and the latest ones will do.
        for old in list(self._starts)[_STRETCHES_KEPT:-_STRETCHES_KEPT]:
            if "after" in old:
                del self._starts[old]

    def begin_loop(self) -> None:
        """Data that is replayed may draw from a generator among the parts."""
        if self.is_catching_up:
            self._rewind(_LOOP)
        else:
            self._starts[_LOOP] = self._own_states()

    def forget(self, prefix: str) -> None:
        for known in (self._starts, self._ends, self._orders.shuffled):
            for name in [name for name in known if name.startswith(prefix)]:
                del known[name]

    def state(self) -> list[Any]:
        return [self._starts, self._ends, self._orders.shuffled]

    def restore(self, state: list[Any]) -> None:
        (self._starts, self._ends, self._orders.shuffled), self.is_catching_up = state, True

    def _states(self) -> dict[str, Any]:
        return {_GLOBAL: global_rng.capture(), **self._own_states()}

    def _own_states(self) -> dict[str, Any]:
        return {path: generators.state_of(each) for path, each in self._own.items()}

    def _rewind(self, stretch: str) -> None:
        for name, state in self._starts.get(stretch, {}).items():
            if name == _GLOBAL:
                global_rng.restore(state)
            else:
                generators.restore(self._own[name], state)

"""Makes draws from the user's own generators a function of a row's place, like the global ones'.

A generator's *key* is a digest of the state in which it was found. It is seeded from that while
its stage works, and then put back, since a model or a callback may draw from it too.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import pack, unpack
from orchestra.dataset._reachable import generators_of, makes_its_generator
from orchestra.rng import generators
from orchestra.rng.rng_keys import derive_int

_MOST_REMEMBERED = 256
_uses: dict[int, tuple[Any, int]] = {}
"""By id: a generator, and how many stages of iterators without a seed have had it."""


class OwnGenerators:
    """Those that one stage's *holder* reaches. Any that has no key is only watched."""

    def __init__(self, holder: Any, stage: str, ignored: Sequence[Any] = ()) -> None:
        self._holder, self.stage, self._ignored = holder, stage, ignored
        self._found = generators_of(holder, ignored)
        self.keys: dict[str, str] = {}
        self.has_looked = False
        self.reported: set[str] = set()
        """Strays that were found elsewhere, such as in worker processes."""
        self._parked: dict[str, Any] = {}
        self._made: dict[str, Any] = {}
        self._bind()

    def __getstate__(self) -> dict[str, Any]:
        # A module's globals are not pickled, so a spawned worker has to find its own.
        return {**vars(self), "_found": None, "_keyed": None, "_made": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _found=generators_of(state["_holder"]))
        self._bind()

    def new_keys(
        self, seed: int | None, shard: tuple[int, ...], others: Sequence[Self]
    ) -> dict[str, str]:
        """Equal generators get equal keys, but one that *others* have too gets another here."""
        earlier = [id(each) for other in others for each in other._found.values()]
        return {
            path: fingerprint(
                [
                    _digest(each),
                    seed,
                    shard,
                    _next_use(each) if seed is None else earlier.count(id(each)),
                ]
            )
            for path, each in self._found.items()
            if str(getattr(each, "device", "cpu")) == "cpu"  # a worker may have no other device
        }

    def use(self, keys: dict[str, str]) -> None:
        self.keys = keys
        self._bind()

    @contextmanager
    def at(self, *place: int | str) -> Iterator[None]:
        """Go on from where they were parked. One that has not drawn is seeded for the *place*."""
        found = [(each, generators.state_of(each)) for each in self._keyed.values()]
        lent = [(vars(self._found[path]), self._keyed[path]) for path in self._makers]
        before = [dict(attributes) for attributes, _ in lent]
        self._seeded = {}
        try:
            for attributes, generator in lent:
                attributes.update(generator=generator, _generator_pid=os.getpid())
            for path, generator in self._keyed.items():
                if path in self._parked:
                    generators.restore(generator, self._parked[path])
                else:
                    _reseed(generator, derive_int(self.keys[path], *place))
                    self._seeded[path] = _digest(generator)
            yield
        finally:
            self.park()
            for generator, state in found:
                generators.restore(generator, state)
            for (attributes, _), old in zip(lent, before, strict=True):
                del attributes["_generator_pid"]
                attributes.update({n: old[n] for n in ("generator", "_generator_pid") if n in old})

    def park(self) -> None:
        """Inside `at`: note the states of those that have drawn."""
        for path, generator in self._keyed.items():
            if path in self._parked or _digest(generator) != self._seeded.get(path):
                self._parked[path] = generators.state_of(generator)

    def unpark(self) -> None:
        for path in self._parked.keys() & self._keyed.keys():
            generators.restore(self._keyed[path], self._parked[path])

    def state(self, *, with_made: bool = False) -> dict[str, Any]:
        made = {p: generators.state_of(each) for p, each in self._made.items()} if with_made else {}
        return {p: pack(_wide(s), "a generator's state") for p, s in (made | self._parked).items()}

    def restore(self, state: dict[str, Any]) -> None:
        states = {path: _narrow(unpack(each)) for path, each in state.items()}
        self._parked = {path: each for path, each in states.items() if path in self._keyed}
        for path in states.keys() & self._made.keys():
            generators.restore(self._made[path], states[path])

    def note_made(self) -> bool:
        """Note the generators that have come since the stage was opened. Tell if there are any."""
        self._made = self._new()
        return bool(self._made)

    def look(self) -> None:
        """Call it after the stage's first call."""
        self.has_looked = True
        self.note_made()

    def report_lasting(self) -> None:
        """Count as strays those that were there the last time too."""
        before = self._made
        self.note_made()
        self.reported |= {path for path, each in self._made.items() if before.get(path) is each}

    def strays(self) -> set[str]:
        """Return the paths of the generators that are in use, and not keyed.

        One that each call makes anew carries nothing from row to row, so it does not count.
        """
        new = self._new() if self.has_looked else {}
        made = {path for path, each in new.items() if self._made.get(path, each) is each}
        drawn = {path for path, was in self._watched.items() if _digest(self._found[path]) != was}
        return made | drawn | self.reported

    def _new(self) -> dict[str, Any]:
        known = set(map(id, [*self._found.values(), *self._keyed.values()]))
        found = generators_of(self._holder, self._ignored).items()
        return {
            p: each for p, each in found if id(each) not in known and generators.is_generator(each)
        }

    def _bind(self) -> None:
        keyed = {path: each for path, each in self._found.items() if path in self.keys}
        self._makers = [path for path, each in keyed.items() if makes_its_generator(each)]
        self._keyed = keyed | {p: keyed[p].get_generator(keyed[p].seed) for p in self._makers}
        self._watched = {p: _digest(each) for p, each in self._found.items() if p not in keyed}


def _digest(found: Any) -> str:
    return fingerprint(found.seed if makes_its_generator(found) else generators.state_of(found))


def _next_use(generator: Any) -> int:
    """Without a seed, a second iterator draws other numbers, and a second run of the script not."""
    _, count = _uses.pop(id(generator), (None, 0))
    _uses[id(generator)] = generator, count + 1
    if len(_uses) > _MOST_REMEMBERED:
        del _uses[next(iter(_uses))]
    return count


def _reseed(generator: Any, seed: int) -> None:
    bits: Any = getattr(generator, "_bit_generator", None)
    if isinstance(generator, np.random.RandomState) and type(bits) is not np.random.MT19937:
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        generators.reseed(generator, seed)


def _wide(state: Any) -> Any:
    """Turn NumPy's integers into text: few JSON readers keep 128 bits."""
    if isinstance(state, dict):
        return {name: hex(v) if type(v) is int else _wide(v) for name, v in state.items()}
    return state


def _narrow(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _narrow(value) for name, value in state.items()}
    return int(state, 16) if isinstance(state, str) and state.startswith("0x") else state

"""Makes draws from the global generators a function of a row's place in the pipeline.

Seeding Python, NumPy and torch costs several microseconds, too much for each row. So a stage
seeds them once for each fixed block of its rows, and parks their state between requests. What a
row draws then depends neither on the batch size nor on the model's own draws.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from orchestra.codec.packing import pack, unpack
from orchestra.dataset._own_rng import OwnGenerators
from orchestra.rng import GLOBAL_TWISTER, Pcg, Twister, TwisterState, public_state, twister_state
from orchestra.rng.rng_keys import derive

T = TypeVar("T")

ROW_BLOCK = 64
"""How many rows share one seeding. Results depend on it. A batch is a block of its own."""

_TWISTER_BYTES = 624 * 4

_set_bit_generator: Any = np.random.set_bit_generator  # type: ignore[attr-defined, unused-ignore]
_get_bit_generator: Any = np.random.get_bit_generator  # type: ignore[attr-defined, unused-ignore]


class preserve_rng:
    """Keeps the model's stream out of the way while a pipeline runs user code.

    NumPy's cached second Gaussian is dropped, alike in every run.
    """

    def __init__(self) -> None:
        # Swapping NumPy's generator for a small one is far cheaper than copying its state.
        self._scratch = Pcg().bits

    @staticmethod
    def as_if_entered() -> None:
        """Have the block's effect on the model's stream, for a request that runs no user code."""
        _set_bit_generator(_get_bit_generator())

    def __enter__(self) -> None:
        torch = sys.modules.get("torch")
        self._python = GLOBAL_TWISTER.get()
        self._numpy = _get_bit_generator()
        self._torch = torch and torch.default_generator.get_state()
        _set_bit_generator(self._scratch)

    def __exit__(self, *_: object) -> None:
        GLOBAL_TWISTER.set(self._python)
        _set_bit_generator(self._numpy)
        if self._torch is not None:
            sys.modules["torch"].default_generator.set_state(self._torch)


class GlobalRng:
    """The global generators of one stage, and its code's *own*. Use it inside a `preserve_rng`.

    Without a *seed*, they are the same in every pass and run.
    """

    def __init__(
        self, seed: int | None, stage: str, block: int, own: OwnGenerators | None = None
    ) -> None:
        self.block = block
        self.own = own
        self._name = f"{seed or 0}/globals/{stage}"
        self._is_frozen = seed is None
        self.reports = False
        """Whether `drawn` is going to be asked, also at the end of a block."""
        self._pass = self._last_block = 0
        self._parked: dict[str, Any] = {}
        self._pcg = Pcg()
        self._undrawn_numpy: bytes | None = None
        """NumPy's key as the block was seeded, or None once it is known to have drawn."""

    def begin(self, pass_index: int) -> None:
        self._pass, self._parked = pass_index, {}
        if self.own:
            self.own.restore({})

    def seed_call(self, pass_index: int, number: int) -> None:
        """Seed the generators for a call that is a block of its own, so nothing is parked."""
        self._pass = pass_index
        self._seed(number)

    @contextmanager
    def aside(self, pass_index: int) -> Iterator[None]:
        """For user code that runs outside a request: seed them as for the pass's first row."""
        with preserve_rng():
            self.seed_call(pass_index, 0)
            yield

    def call(
        self, pass_index: int, number: int, work: Callable[..., T], /, *given: Any, **named: Any
    ) -> T:
        """Do *work* as a block of its own."""
        self.seed_call(pass_index, number)
        if (own := self.own) and own.keys:
            own.restore({})
            with own.at(pass_index, number):
                result = work(*given, **named)
        else:
            result = work(*given, **named)
        if own and not own.has_looked:
            own.look()
        return result

    def spans(self, offset: int, count: int) -> Iterator[tuple[int, int]]:
        """Split *count* rows from *offset* at block ends, with the generators set for each part.

        The parts are `(start, stop)`, counted from *offset*.
        """
        start, own = 0, self.own
        while start < count:
            block_index, into_block = divmod(offset + start, self.block)
            if into_block and self._parked:
                self._unpark()
            else:
                self._seed(block_index)
            stop = min(count, start + self.block - into_block)
            self._last_block = block_index
            if own and (own.keys or not own.has_looked):
                yield from self._own_spans(own, start, stop, is_first=not into_block)
            else:
                yield start, stop
            start = stop
        is_needed = (offset + count) % self.block or (self.reports and self.block > 1)
        self._parked = self._park() if is_needed else {}

    def _own_spans(
        self, own: OwnGenerators, start: int, stop: int, *, is_first: bool
    ) -> Iterator[tuple[int, int]]:
        if is_first:
            own.restore({})
        with own.at(self._pass, self._last_block):
            if not own.has_looked:
                yield start, (start := start + 1)
                own.look()
            if start < stop:
                yield start, stop

    def has_drawn(self, block_index: int) -> bool:
        """Tell whether the generators have moved since they were seeded for this block."""
        fresh = self._fresh(block_index)
        return not all(_same(state, fresh[name]) for name, state in self._park().items())

    def drawn_so_far(self) -> dict[str, Any]:
        """Inside a span: return what its later rows need of the earlier."""
        if self.block == 1:
            return {}
        self._parked = self._park()
        if self.own:
            self.own.park()
        return self.drawn()

    def go_on_from(self, drawn: dict[str, Any]) -> None:
        """Inside a span: go to where `drawn_so_far` was called."""
        self._load(drawn)
        if self._parked:
            self._unpark()
        if self.own:
            self.own.unpark()

    def state(self, offset: int) -> dict[str, Any]:
        """Return what the row at *offset* needs of the rows before it; usually nothing."""
        return self.drawn() if offset % self.block else {}

    def drawn(self) -> dict[str, Any]:
        """Return the generators that the latest block has drawn from."""
        own = self.own.state() if self.own and self.own.keys and self.block > 1 else {}
        return {**self._drawn_globals(), **({"own": own} if own else {})}

    def _drawn_globals(self) -> dict[str, Any]:
        if not self._parked:
            return {}
        fresh = self._fresh(self._last_block)
        drawn = {name: s for name, s in self._parked.items() if not _same(s, fresh[name])}
        if "python" in drawn:
            version, words, gaussian = public_state(drawn["python"])
            drawn["python"] = (version, np.array(words, np.uint32), gaussian)
        if "torch" in drawn:
            drawn["torch"] = drawn["torch"].numpy()
        if "numpy" in drawn:  # as text: few JSON readers keep 128-bit integers
            words = {name: hex(word) for name, word in drawn["numpy"]["state"].items()}
            drawn["numpy"] = {**drawn["numpy"], "state": words}
        packed: dict[str, Any] = pack(drawn, "the state of the global generators")
        return packed

    def restore(self, pass_index: int, state: dict[str, Any], offset: int) -> None:
        self._pass, self._last_block = pass_index, offset // self.block
        self._load(state if offset % self.block else {})

    def _load(self, state: dict[str, Any]) -> None:
        if self.own:
            self.own.restore(state.get("own", {}))
        drawn = unpack({name: each for name, each in state.items() if name != "own"})
        if "python" in drawn:
            version, words, gaussian = drawn["python"]
            (checked := random.Random(0)).setstate((version, tuple(words.tolist()), gaussian))
            drawn["python"] = Twister(checked).get()
        if "torch" in drawn:
            import torch

            drawn["torch"] = torch.from_numpy(drawn["torch"])
        if "numpy" in drawn:
            words = {name: int(word, 16) for name, word in drawn["numpy"]["state"].items()}
            drawn["numpy"]["state"] = words
        self._parked = {**self._fresh(self._last_block), **drawn} if drawn else {}

    def _seeds(self, pcg: Pcg, block_index: int) -> tuple[TwisterState, int]:
        """Seed *pcg*, whose first outputs are Python's state and torch's seed."""
        pcg.set(derive(f"{self._name}/{0 if self._is_frozen else self._pass}/{block_index}"))
        words = pcg.bits.random_raw(_TWISTER_BYTES // 8 + 1)
        return twister_state(words.tobytes()[:_TWISTER_BYTES]), words.item(-1)

    def _seed(self, block_index: int) -> None:
        python, torch_seed = self._seeds(self._pcg, block_index)
        GLOBAL_TWISTER.set(python)
        _set_bit_generator(self._pcg.bits)
        self._undrawn_numpy = self._pcg.get()
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(torch_seed)

    def _fresh(self, block_index: int) -> dict[str, Any]:
        python, torch_seed = self._seeds(pcg := Pcg(), block_index)
        fresh = {"python": python, "numpy": pcg.get()}
        if torch := sys.modules.get("torch"):
            fresh["torch"] = torch.Generator().manual_seed(torch_seed).get_state()
        return fresh

    def _park(self) -> dict[str, Any]:
        """NumPy's state is a key until it is drawn from. Then it may have a cached Gaussian."""
        numpy: Any = self._undrawn_numpy
        if self._pcg.get() != numpy or _get_bit_generator() is not self._pcg.bits:
            numpy = np.random.get_state(legacy=False)
        parked = {"python": GLOBAL_TWISTER.get(), "numpy": numpy}
        if torch := sys.modules.get("torch"):
            parked["torch"] = torch.default_generator.get_state()
        return parked

    def _unpark(self) -> None:
        GLOBAL_TWISTER.set(self._parked["python"])
        _set_bit_generator(self._pcg.bits)
        if type(numpy := self._parked["numpy"]) is bytes:
            self._pcg.set(numpy)
            self._undrawn_numpy = numpy
        else:
            np.random.set_state(numpy)
            self._undrawn_numpy = None
        if "torch" in self._parked:
            sys.modules["torch"].default_generator.set_state(self._parked["torch"])


class NoGlobalRng(GlobalRng):
    """For a pipeline on a thread of its own, which must leave the global generators alone."""

    def __init__(self) -> None:
        super().__init__(None, "", 1)

    def _seed(self, block_index: int) -> None:
        pass

    @contextmanager
    def aside(self, pass_index: int) -> Iterator[None]:
        yield

    def has_drawn(self, block_index: int) -> bool:
        return False

    def drawn_so_far(self) -> dict[str, Any]:
        return {}


def _same(one: Any, other: Any) -> bool:
    return bool(one.equal(other) if hasattr(one, "equal") else one == other)

"""Makes draws from the global generators a function of a row's place in the pipeline.

Seeding Python, NumPy and torch costs several microseconds, too much for each row. So a stage
seeds them once for each fixed block of its rows, and parks their state between requests. What a
row draws then depends neither on the batch size nor on the model's own draws.
"""

import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestra.codec.packing import pack, unpack
from orchestra.rng import GLOBAL_TWISTER, Pcg, Twister, TwisterState, public_state, twister_state
from orchestra.rng.rng_keys import derive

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
    """The global generators of one stage. Use it inside a `preserve_rng`.

    Without a *seed*, they are the same in every pass and run.
    """

    def __init__(self, seed: int | None, stage: str, block: int) -> None:
        self.block = block
        self._name = (seed or 0, "globals", stage)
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

    def seed_call(self, pass_index: int, number: int) -> None:
        """Seed the generators for a call that is a block of its own, so nothing is parked."""
        self._pass = pass_index
        self._seed(number)

    def spans(self, offset: int, count: int) -> Iterator[tuple[int, int]]:
        """Split *count* rows from *offset* at block ends, with the generators set for each part.

        The parts are `(start, stop)`, counted from *offset*.
        """
        start = 0
        while start < count:
            block_index, into_block = divmod(offset + start, self.block)
            if into_block and self._parked:
                self._unpark()
            else:
                self._seed(block_index)
            stop = min(count, start + self.block - into_block)
            yield start, stop
            start = stop
        self._last_block = (offset + count - 1) // self.block
        is_needed = (offset + count) % self.block or (self.reports and self.block > 1)
        self._parked = self._park() if is_needed else {}

    def state(self, offset: int) -> dict[str, Any]:
        """Return what the row at *offset* needs of the rows before it; usually nothing."""
        return self.drawn() if offset % self.block else {}

    def drawn(self) -> dict[str, Any]:
        """Return the generators that the latest block has drawn from."""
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
        drawn = unpack(state) if offset % self.block else {}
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
        pcg.set(derive(*self._name, 0 if self._is_frozen else self._pass, block_index))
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


def _same(one: Any, other: Any) -> bool:
    return bool(one.equal(other) if hasattr(one, "equal") else one == other)

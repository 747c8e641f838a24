"""What the cursors of one iterator share: the seed, the names of stages, sources and knobs."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from orchestra.dataset._epoch_teller import EpochTeller, Telling
from orchestra.dataset._feedback.hooks import MapHooks
from orchestra.dataset._feedback.knob import KnobSchedule
from orchestra.dataset._feedback.pacing import Pace
from orchestra.dataset._global_rng import ROW_BLOCK, GlobalRng, NoGlobalRng
from orchestra.dataset._order import SourceOrder
from orchestra.dataset._own_rng import OwnGenerators
from orchestra.dataset._positions import (
    SOURCE_STRIDE,
    TAG_STRIDE,
    Position,
    first_position,
    source_positions,
)
from orchestra.dataset._share import Share
from orchestra.dataset._skip_log import SkipLog
from orchestra.dataset._tuning.worker_settings import Buffer, WorkerSettings
from orchestra.errors import PipelineError

_ROWS_NAMED = 8
_SIGNS_OF_A_SCALAR = (
    "unsized object",
    "over a 0-d array",
    "'numpy.ndarray' object has no attribute",
)

Origin = tuple[int, ...]
"""A row's source pass and source row, and its position's higher bits if it has any."""


class Context:
    def __init__(self, seed: int, knobs: KnobSchedule, *, seeds_globals: bool = True) -> None:
        self.seed = seed
        self.knobs = knobs
        self._seeds_globals = seeds_globals
        # These three go by the id of a stage's node.
        self.shares: Mapping[int, Share] = {}
        self.hooks: Mapping[int, MapHooks] = {}
        self.paces: Mapping[int, Pace] = {}
        self.tunables: list[WorkerSettings | Buffer] = []
        self.measure: Callable[[Any, Any], Any] | None = None
        """Takes a node and its new cursor, and returns the cursor to use."""
        self.is_on_thread = False
        """True while the stages that a prefetch thread will run are opened."""
        self.reads_in_bulk = False
        """True while the stages before an inline prefetch are opened."""
        self.runs_user_code = False
        self.may_skip_rows = False
        self.reads_ahead = True
        """False during a restore, which must leave every cursor exactly at its place."""
        self.is_saving = False
        """True while a state is taken for the user, and not as one of many for reading ahead."""
        self.shard: tuple[int, ...] = ()
        """Keeps the shards of one source from drawing the same numbers."""
        self.sources: list[SourceOrder] = []
        self.stream_heads: dict[int, str] = {}
        """For ranks to compare: the fingerprint of each stream's first row."""
        self.skip_logs: list[SkipLog] = []
        self.own_generators: list[OwnGenerators] = []
        self.saved_keys: dict[str, dict[str, str]] | None = None
        """For a restore: the keys of the user's generators, by stage."""
        self.is_seeded = True
        """False if the seed was drawn for this iterator."""
        self.telling: Telling = "all"
        self.tellers: list[EpochTeller] = []
        self.is_as_in_format_1 = False
        """True after a restore of an earlier release's state, whose streams keep their rows."""
        self.streams_files = False
        """Likewise, of a state whose files had no index, and were read one at a time."""
        self.largest_buffer = 0
        """That of any of the plan's shuffles, in rows."""
        self.deals_by_length: set[int] = set()
        """The ids of the streams by whose `len()` the ranks know their rows."""
        self.turns = 0
        """How many passes the endless repeats have ended."""
        self._counts: Counter[str] = Counter()

    def add_source(self, order: SourceOrder) -> int:
        """Return the first position of the new source."""
        self.sources.append(order)
        return (len(self.sources) - 1) * SOURCE_STRIDE

    def name_stage(self, op: str) -> str:
        """Number stages within their kind, so that adding a shuffle leaves a map's draws alone."""
        self._counts[op] += 1
        return f"{op} {self._counts[op]}"

    def opened_so_far(self) -> Hashable:
        """Return all that the names and positions of the next stages depend on."""
        return len(self.sources), frozenset(self._counts.items()), self.shard

    def name_source(self) -> str:
        return "source" if len(self.sources) <= 1 else f"source {len(self.sources)}"

    def global_rng(
        self, stage: str, holder: Any = None, *, batched: bool = False, frozen: bool = False
    ) -> GlobalRng:
        """The generators that the *holder* of the stage's code reaches are seeded too."""
        if not self._seeds_globals:
            return NoGlobalRng()
        self.runs_user_code = True
        if frozen:
            return GlobalRng(None, "frozen", ROW_BLOCK)
        name = "/".join(map(str, (stage, *self.shard)))
        own = None if holder is None else self.own_rng(stage, holder)
        return GlobalRng(self.seed, name, 1 if batched else ROW_BLOCK, own)

    def own_rng(
        self, stage: str, holder: Any, *, frozen: bool = False, ignored: Sequence[Any] = ()
    ) -> OwnGenerators:
        own = OwnGenerators(holder, stage, ignored)
        if self.saved_keys is not None:
            own.use(self.saved_keys.get(stage, {}))
        elif frozen and self._seeds_globals:
            own.use(own.new_keys(0, (), ()))
        elif self._seeds_globals:
            seed = self.seed if self.is_seeded else None
            own.use(own.new_keys(seed, self.shard, self.own_generators))
        self.own_generators.append(own)
        return own

    def teller(self, source: Any, *, frozen: bool = False) -> EpochTeller:
        telling = "source" if self.is_as_in_format_1 else self.telling
        self.tellers.append(EpochTeller(source, telling, is_frozen=frozen))
        return self.tellers[-1]

    def skip_log(self) -> SkipLog:
        self.skip_logs.append(SkipLog(len(self.skip_logs)))
        return self.skip_logs[-1]

    def origins(self, positions: Sequence[Position]) -> Sequence[Origin]:
        """Return what each row's `rng` depends on. A batch's is that of its first row."""
        if isinstance(positions, range):
            highest = max(positions[0], positions[-1])
        else:
            highest = max(positions := [first_position(position) for position in positions])
        if highest < SOURCE_STRIDE:
            return self.sources[0].locate(positions)
        return [self._origin(position) for position in positions]

    def name_rows(self, position: Position) -> str:
        positions = source_positions(position)
        names = [
            self._source_of(each).name_row(self._origin(each)[1])
            for each in positions[:_ROWS_NAMED]
        ]
        if len(names) > 1 and all(name.startswith("row ") for name in names):
            names = [f"rows {names[0][4:]}", *(name[4:] for name in names[1:])]
        return ", ".join([*names, "..."] if len(positions) > _ROWS_NAMED else names)

    def failure(self, stage: str, position: Position, error: Any) -> PipelineError:
        """Return the error that stands for one that user code raised, or for its text."""
        text = describe(error) if isinstance(error, BaseException) else error
        return PipelineError(f"{stage} failed at {self.name_rows(position)}: {text}")

    def _source_of(self, position: int) -> SourceOrder:
        return self.sources[position % TAG_STRIDE // SOURCE_STRIDE]

    def _origin(self, position: int) -> Origin:
        high, local = divmod(position, SOURCE_STRIDE)
        [place] = self._source_of(position).locate([local])
        return (*place, high) if high else place


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    if any(sign in text for sign in _SIGNS_OF_A_SCALAR):
        return f"{text} (a number or a text arrives as a 0-d array; value.item() unwraps it)"
    return text

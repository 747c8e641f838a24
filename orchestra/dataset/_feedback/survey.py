"""What a plan shows about its feedback, before any row is read."""

import math
from collections.abc import Iterator

import attrs

from orchestra.dataset._feedback.callbacks import WaitedDSCallback, overrides
from orchestra.dataset._feedback.pacing import Pace
from orchestra.dataset._plan import Node
from orchestra.dataset._stages.batch import Batch
from orchestra.dataset._stages.combine import Zip
from orchestra.dataset._stages.map import Filter, Map
from orchestra.dataset._stages.prefetch import Prefetch
from orchestra.dataset._stages.repeat import Repeat
from orchestra.dataset._stages.select import Project, Rename, Slice
from orchestra.dataset._stages.shuffle import Shuffle


def paces(node: Node, rows: int | None = 1, *, repeated: bool = False) -> dict[int, Pace]:
    """Return the pace of each stage that has feedback at or before it, by the stage's id."""
    if not node.has_feedback():
        return {}
    if isinstance(node, Map | Filter) and node.may_drop():
        rows = None
    lag = min((use.knob.lag for use in node.all_knob_uses()), default=0)
    found = {id(node): Pace(None if node.has_callbacks() else rows, lag)}
    if isinstance(node, Batch):
        # Before a repeat, a dropped remainder is read for a batch that it does not go into.
        is_even = rows == 1 and not (repeated and node.drop_remainder)
        rows = node.fixed_size() if is_even else None
    elif not isinstance(node, Map | Project | Rename | Prefetch | Repeat):
        rows = None
    for each in node.inputs():
        found |= paces(each, rows, repeated=repeated or isinstance(node, Repeat))
    return found


def waited_maps(node: Node, rows: int, passes: float = 1) -> Iterator[tuple[WaitedDSCallback, int]]:
    """Yield each waited callback, with the least that its map makes for the first *rows* rows.

    That is 0 for a callback that waits only for epochs. The rows may span several *passes*.
    """
    rows = int(min(rows, (node.size() or rows) * passes))
    if isinstance(node, Repeat):
        passes *= node.count or math.inf
    elif isinstance(node, Batch | Shuffle):
        passes = 1
    for each in node.inputs():
        yield from waited_maps(each, _least_input(node, rows), passes)
    for callback in node.callbacks():
        if isinstance(callback, WaitedDSCallback):
            yield callback, rows if overrides(callback, "sync_step_begin") else 0


def without_callbacks(node: Node) -> Node:
    rebuilt = node.rebuilt(without_callbacks)
    return attrs.evolve(rebuilt, hooks=()) if isinstance(rebuilt, Map) else rebuilt


def _least_input(node: Node, rows: int) -> int:
    if isinstance(node, Batch):
        return rows * (node.fixed_size() or 1)
    if isinstance(node, Shuffle):
        return rows + node.buffer_size - 1
    if isinstance(node, Slice):
        return node.start + (rows - 1) * node.step + 1
    keeps_count = isinstance(node, Map | Filter | Project | Rename | Prefetch | Repeat | Zip)
    return rows if keeps_count else 1

"""Decides, from the unbroken run, where the kills fall and which calls need saves for them."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

import msgspec

from orchestra.drill._orders import Activity, Kill
from orchestra.drill._records import Spent
from orchestra.drill._trace import Trace

_SAVES_PER_KILL = 4
_AT_ONCE = 1e-9


def draw_kills(traces: Mapping[int, Trace], count: int, seed: int) -> list[Kill]:
    """Return *count* kills in the order of training, or one for each step if that is fewer."""
    draws = random.Random(seed)
    used: Counter[Activity] = Counter()
    kills = []
    for call, share in sorted(_shares(traces, count).items()):
        for stretch in _stretches(traces[call], share):
            # Saves and evaluations are few and short, but it is there that most goes wrong.
            activities = sorted({each.activity for each in stretch})
            activity = min(activities, key=lambda each: (used[each], draws.random()))
            used[activity] += 1
            spent = draws.choice([each for each in stretch if each.activity == activity])
            kills.append(Kill(call, spent.step, activity, draws.random() * spent.seconds))
    return kills


def aim(kills: list[Kill], sizes: list[int], seed: int) -> list[Kill]:
    """Draw a rank for each kill, among the *sizes* ranks of its launch. They take turns."""
    draws = random.Random(f"ranks {seed}")
    used: Counter[int] = Counter()
    aimed = []
    for kill, size in zip(kills, sizes, strict=True):
        rank = min(range(size), key=lambda each: (used[each], draws.random()))
        used[rank] += size > 1
        aimed.append(msgspec.structs.replace(kill, rank=rank))
    return aimed


def save_intervals(traces: Mapping[int, Trace], kills: list[Kill]) -> dict[int, float]:
    """Return seconds between `resume-` saves, for calls with no checkpoint in their first half."""
    intervals = {}
    for call, share in Counter(kill.call for kill in kills).items():
        trace = traces[call]
        saves = (each.step for each in trace.spent if each.activity == Activity.SAVE)
        if not any(step <= _middle(trace) for step in saves):
            steps = (each.seconds for each in trace.spent if each.activity == Activity.STEP)
            steps_between = len(trace.updated) // (share * _SAVES_PER_KILL + 1)
            # Halved, because the killed run may have the machine more to itself.
            seconds = statistics.median(steps) * (steps_between // 2)
            intervals[call] = max(seconds, _AT_ONCE)
    return intervals


def resumable_calls(traces: Mapping[int, Trace]) -> frozenset[int]:
    folders = {call: trace.attempts[0].output_dir for call, trace in traces.items()}
    users = Counter(folders.values())
    return frozenset(call for call, folder in folders.items() if users[folder] == 1)


def _shares(traces: Mapping[int, Trace], count: int) -> Counter[int]:
    """Give each call a kill before any gets a second, and the rest by length."""
    lengths = {call: len(trace.updated) for call, trace in traces.items() if trace.updated}
    shares: Counter[int] = Counter()
    for _ in range(min(count, sum(lengths.values()))):
        shares[min(lengths, key=lambda call: (shares[call] / lengths[call], -lengths[call]))] += 1
    return shares


def _stretches(trace: Trace, count: int) -> Iterator[list[Spent]]:
    """Cut the call into *count* equal ranges of steps."""
    steps = list(trace.updated)
    cuts = [math.ceil(index * len(steps) / count) for index in range(count + 1)]
    for index, (start, end) in enumerate(pairwise(cuts)):
        stretch = [each for each in trace.spent if steps[start] <= each.step <= steps[end - 1]]
        if index == count // 2:
            # One kill is sure to have a save behind it and a step ahead.
            middle = _middle(trace)
            stretch = [each for each in stretch if middle < each.step < steps[-1]] or stretch
        yield stretch


def _middle(trace: Trace) -> int:
    return (min(trace.updated) - 1 + max(trace.updated)) // 2

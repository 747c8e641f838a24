"""Compares the runs of a callback, and says what differs and what is to blame."""

from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import attrs

from orchestra import events
from orchestra.testing._callback_runs import Observed
from orchestra.testing._memory import Home, Memory
from orchestra.testing._snapshots import Camera, Difference, Special, differences


class Fault(NamedTuple):
    culprits: dict[str, Home]
    """The variables that are to blame, if any can be seen."""
    evidence: list[str]


class _Runs(NamedTuple):
    """Two runs, and what to call them."""

    one: Observed
    other: Observed
    names: tuple[str, str]


def between_unbroken(first: Observed, second: Observed, ignored: Collection[str]) -> Fault | None:
    """The *second* may have been killed, and is then compared as far as it came."""
    runs = _Runs(first, second, ("one run", "the next"))
    pairs = zip(first.memories, second.memories, strict=False)
    culprits, evidence = _first_disagreement(
        runs, ((moment, one, other) for (moment, one), (_, other) in pairs)
    )
    evidence += _outward_evidence(runs, ignored)
    return Fault(culprits, evidence) if evidence else None


def after_resume(unbroken: Observed, resumed: Observed, ignored: Collection[str]) -> Fault | None:
    runs = _Runs(unbroken, resumed, ("the unbroken run", "the resumed one"))
    # A step that is begun or saved twice may be resumed in between, so the last time counts.
    expected = dict(unbroken.memories)

    def paired(memories: list[tuple[str, Memory]]) -> list[tuple[str, Memory, Memory]]:
        return [(at, expected[at], found) for at, found in dict(memories).items() if at in expected]

    # What is lost, but set again within one step, is no fault unless it shows in some other way.
    lost, loss = _first_disagreement(runs, paired(resumed.memories)[:1])
    lasting, evidence = _first_disagreement(
        runs, paired(resumed.memories[resumed.first_moments :]), _settings(unbroken, resumed)
    )
    outward = _outward_evidence(runs, ignored)
    if not (lasting or outward):
        return None
    if confirmed := {name: home for name, home in lasting.items() if name in lost}:
        return Fault(confirmed, evidence + outward)
    return Fault(lost or lasting, loss + evidence + outward)


def _settings(unbroken: Observed, resumed: Observed) -> set[str]:
    """Return what the begin hooks set and nothing changes, such as this attempt's first step."""
    if not (unbroken.memories and resumed.memories):
        return set()
    names = set(_differing(resumed.built, resumed.memories[0][1]))
    for run in unbroken, resumed:
        for _, memory in run.memories[1:] if names else ():
            names -= _differing(run.memories[0][1], memory).keys()
    return names


def _first_disagreement(
    runs: _Runs, moments: Iterable[tuple[str, Memory, Memory]], excused: Collection[str] = ()
) -> Fault:
    for moment, one, other in moments:
        found = {name: each for name, each in _differing(one, other).items() if name not in excused}
        if found:
            homes = {name: (other | one)[name].home for name in found}
            told = [f"{moment}, {each.told(*runs.names)}" for each in found.values()]
            return Fault(homes, [text[0].upper() + text[1:] for text in told])
    return Fault({}, [])


def _differing(one: Memory, other: Memory) -> dict[str, Difference]:
    found = {}
    for name in one | other:
        mine, theirs = (
            side[name].value if name in side else Special.MISSING for side in (one, other)
        )
        # None is also what a handle leaves behind once it is closed.
        is_unset = all(value is None or value is Special.MISSING for value in (mine, theirs))
        if not is_unset and (first := next(differences(mine, theirs, name), None)):
            found[name] = first
    return found


def _outward_evidence(runs: _Runs, ignored: Collection[str]) -> list[str]:
    """Return the first thing that differs outside the callback: an error, an event or a weight."""
    one, other, names = runs
    if other.error:
        return [f"Only {names[1]} raised {type(other.error).__name__}: {other.error}".rstrip(".")]
    if found := next(_history_differences(runs, ignored), None):
        return [found]
    weights = () if other.was_killed else differences(one.weights, other.weights, "model")
    return [f"At the end, {each.told(*names)}" for each in weights][:1]


def _history_differences(runs: _Runs, ignored: Collection[str]) -> Iterator[str]:
    history = runs.one.history[: len(runs.other.history) if runs.other.was_killed else None]
    step = 0
    for one, other in zip_longest(history, runs.other.history):
        step = getattr(one, "step", step)
        if one != other:
            for each in _event_differences(one, other):
                is_ignored = isinstance(one, events.SaveBegan) and any(
                    f"[{name!r}]" in each.path for name in ignored
                )
                if not is_ignored:
                    yield f"At step {step}, {each.told(*runs.names)}"


def _event_differences(one: events.Event | None, other: events.Event | None) -> list[Difference]:
    if type(one) is not type(other):
        texts = ("none" if event is None else f"{event!r:.160}" for event in (one, other))
        return [Difference("the next event", *texts)]
    mine, theirs = (
        {f".{name}": Camera().take(v) for name, v in attrs.asdict(event, recurse=False).items()}  # type: ignore[arg-type]
        for event in (one, other)
    )
    return list(differences(mine, theirs, type(one).__name__))

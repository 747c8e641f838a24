"""Joins the ranks' traces into one for each run, and tells on which ranks a difference lies."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

import attrs
import msgspec

from orchestra.drill._findings import NO_RESUME_BEFORE, OTHER_RANKS, Difference, Part
from orchestra.drill._records import Inputs
from orchestra.drill._trace import Trace

_NAMED = ("random", "exported", "attributes", "parts", "variables")


class Pair:
    """One call of `train()` in both runs, each given as its traces by rank."""

    def __init__(self, unbroken: Mapping[int, Trace], killed: Mapping[int, Trace]) -> None:
        self._runs = unbroken, killed
        self._steps = {
            step: taken
            for step in sorted(unbroken[0].inputs.keys() & killed[0].inputs.keys())
            if all(taken := [_inputs_of(run, step) for run in self._runs])
        }
        """For each step that all ranks of both runs began: each run's inputs, by rank."""

    def joined(self) -> tuple[Trace, Trace]:
        """A joined fingerprint differs if it does on any rank that both runs had."""
        return self._joined(0), self._joined(1)

    def located(self, found: Difference) -> Difference:
        """Add which ranks have it, and whether their number may be to blame."""
        near = [self._steps[step] for step in (found.step, found.step + 1) if step in self._steps]
        ranks = {rank for taken in near for rank in _ranks_with(found, *taken)}
        if any(len(ours) > 1 for ours, _ in near):
            found = attrs.evolve(found, ranks=tuple(sorted(ranks)))
        for step, (ours, theirs) in reversed(self._steps.items()):
            if step <= max(found.step, min(self._steps)) and len(ours) != len(theirs):
                counts = f"The number of ranks in step {step} was {len(theirs)}, not {len(ours)}."
                return self._with_other_ranks(found, counts)
        return found

    def _with_other_ranks(self, found: Difference, counts: str) -> Difference:
        evidence = (*(each for each in found.evidence if each != NO_RESUME_BEFORE), counts)
        if any(step < found.step for step in self._runs[1][0].resumes):
            doubt = "If a drill without --ranks passes, the script depends on their number."
            return attrs.evolve(found, evidence=(*evidence, doubt))
        finding = OTHER_RANKS._replace(part=found.finding.part)
        return attrs.evolve(found, finding=finding, evidence=evidence)

    def _joined(self, side: int) -> Trace:
        run = self._runs[side]
        hooks = {
            name: overridden
            for trace in run.values()
            for attempt in trace.attempts
            for name, overridden in attempt.hooks.items()
        }
        joined = Trace([msgspec.structs.replace(each, hooks=hooks) for each in run[0].attempts])
        for step, taken in self._steps.items():
            shared = range(min(map(len, taken)))
            joined.inputs[step] = _join(
                taken[side], shared, is_alike=len(taken[0]) == len(taken[1])
            )
            updates = [run[rank].updated.get(step, "") for rank in shared]
            if all(updates):
                joined.updated[step] = " ".join(updates)
        return joined


def _inputs_of(run: Mapping[int, Trace], step: int) -> list[Inputs]:
    """Return none unless every rank came as far."""
    ranks = range(run[0].inputs[step].ranks)
    if all(rank in run and step in run[rank].inputs for rank in ranks):
        return [run[rank].inputs[step] for rank in ranks]
    return []


def _join(by_rank: list[Inputs], shared: range, *, is_alike: bool) -> Inputs:
    """A rank has the same batches in both runs only if the number of ranks *is_alike*."""

    def named(read: Callable[[Inputs], dict[str, str]]) -> dict[str, str]:
        prints = [read(by_rank[rank]) for rank in shared]
        names = {name: None for each in prints for name in each}
        return {name: " ".join(each.get(name, "-") for each in prints) for name in names}

    return msgspec.structs.replace(
        by_rank[0],
        batch=" ".join(each.batch for each in by_rank) if is_alike else by_rank[0].whole_batch,
        weights=" ".join(by_rank[rank].weights for rank in shared),
        **{field: named(attrgetter(field)) for field in _NAMED},
    )


def _ranks_with(found: Difference, unbroken: list[Inputs], killed: list[Inputs]) -> Iterator[int]:
    for rank, (ours, theirs) in enumerate(zip(unbroken, killed, strict=False)):
        if found.finding.part == Part.BATCH:
            differs = len(unbroken) == len(killed) and ours.batch != theirs.batch
        else:
            differs = any(
                getattr(ours, field).get(name) != getattr(theirs, field).get(name)
                for field in _NAMED
                for name in found.names
            )
        if differs:
            yield rank

"""Finds the first effect on the weights or the history, and works back to its cause.

A fingerprint that differs is no fault in itself: a callback may time steps, and a batch may have a
column that the model ignores. So only an effect makes a difference, and fingerprints explain it.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import attrs

from orchestra import events
from orchestra.codec import strict_json
from orchestra.drill import _findings as found
from orchestra.drill._findings import Difference, Finding, Part
from orchestra.drill._records import Inputs
from orchestra.drill._trace import Trace
from orchestra.events.internal import comparable
from orchestra.journal import fields_of
from orchestra.runs import Parting

_NAMES_SHOWN = 3
_EVENT_WIDTH = 160
_WRITES_OF_HOOKS = events.ControlWritten | events.LogsWritten


class _Phase(IntEnum):
    """The order of things within a step."""

    FETCH = 0
    BEGIN = 1
    UPDATE = 2
    AFTER = 3


class _Suspect(NamedTuple):
    since: int
    name: str


def diagnose(unbroken: Trace, killed: Trace, parting: Parting | None) -> Difference | None:
    """*parting* has the first events that differ between the two histories."""
    return _Comparison(unbroken, killed, parting).difference()


def harmless_differences(unbroken: Trace, killed: Trace) -> Iterator[tuple[str, int]]:
    """Of runs that came out the same, yield each input that was not, with its first such step."""
    comparison = _Comparison(unbroken, killed, None)
    for name, read in [
        ("batch contents", lambda inputs: inputs.batch),
        ("random state", lambda inputs: inputs.random),
        ("exported callback state", lambda inputs: inputs.exported),
    ]:
        if (step := comparison.first_step(read)) is not None:
            yield name, step


def lost_variables(unbroken: Trace, killed: Trace) -> tuple[str, ...]:
    """Return those of an own loop that a resume lost, and that still differ at its end."""
    return _names(_Comparison(unbroken, killed, None).lost_variables(max(killed.inputs, default=0)))


class _Comparison:
    def __init__(self, unbroken: Trace, killed: Trace, parting: Parting | None) -> None:
        self._unbroken = unbroken
        self._killed = killed
        self._parting = parting
        self._events: tuple[Any, ...] = parting.values if parting else ()
        self._steps = sorted(unbroken.inputs.keys() & killed.inputs.keys())
        self._steps_after_resumes = {step + 1 for step in killed.resumes}

    def difference(self) -> Difference | None:
        if not (effects := list(self._effects())):
            return None
        step, phase = min(effects)
        explain = (self._of_rows, self._of_begin, self._of_update, self._of_event)[phase]
        blamed = explain(step)
        if phase not in (_Phase.BEGIN, _Phase.UPDATE):
            return blamed
        after = max(step + (phase == _Phase.UPDATE), self._steps[0])
        if not (parts := _names(self._suspects(lambda inputs: inputs.parts, after))):
            return blamed
        if self._killed.is_own_loop and blamed.finding.part == Part.WEIGHTS:
            return attrs.evolve(blamed, names=parts)
        evidence = f"Of the parts, it shows first in {', '.join(parts)}."
        return attrs.evolve(blamed, evidence=(*blamed.evidence, evidence))

    def lost_variables(self, *steps: int) -> list[_Suspect]:
        """One that a launch has yet to assign cannot have had an effect."""
        return [
            each
            for each in self._suspects(lambda inputs: inputs.variables, *steps)
            if each.since in self._steps_after_resumes
            and each.name in self._killed.inputs[each.since].variables
        ]

    def first_step(self, read: Callable[[Inputs], object]) -> int | None:
        return next((step for step in self._steps if self._differs(step, read)), None)

    def _effects(self) -> Iterator[tuple[int, _Phase]]:
        if (step := self.first_step(lambda inputs: inputs.weights)) is not None:
            # The weights that a run starts with come before anything in its history.
            yield (-1 if step == self._steps[0] else step), _Phase.BEGIN
        ours, theirs = self._unbroken.updated, self._killed.updated
        if steps := [step for step in ours.keys() & theirs.keys() if ours[step] != theirs[step]]:
            yield min(steps), _Phase.UPDATE
        if self._parting is None:
            return
        step = self._parting.step
        if self._both_are(events.StepEnded):
            yield step, _Phase.UPDATE
        elif self._both_are(events.DataEvent) and not self._one_is(events.KnobSet):
            yield step + (type(self._events[0]) is not events.BatchDelivered), _Phase.FETCH
        else:
            yield step, _Phase.AFTER

    def _of_rows(self, step: int) -> Difference:
        return Difference(
            step, found.OTHER_ROWS, evidence=(*self._both_events(), *self._losses(step))
        )

    def _of_begin(self, step: int) -> Difference:
        if step < 0:
            evidence = "The weights differ before the first step."
            return Difference(self._steps[0], found.UNSEEDED_MODEL, evidence=(evidence,))
        evidence = (
            f"The weights were the same after the update of step {step - 1}, and then changed."
        )
        causes = [
            self._other_draws(step),
            self._lost_variable(step - 1, step),
            self._lost_state(step - 1, step),
        ]
        blamed = _latest(causes) or self._other_callbacks(step - 1)
        blamed = blamed or Difference(step - 1, found.MODEL_REMEMBERS)
        return attrs.evolve(blamed, evidence=(evidence, *blamed.evidence))

    def _of_update(self, step: int) -> Difference:
        rate = self._other_rate(step)
        causes = [
            self._other_batch(step),
            self._other_draws(step),
            self._lost_variable(step, step),
            self._lost_state(step, step),
        ]
        blamed = _latest(causes)
        if blamed and blamed.finding.part == Part.CALLBACK:
            doubt = "The update differs. If the callback has no say in that, the model has state."
            return attrs.evolve(blamed, evidence=(*blamed.evidence, *(rate or (doubt,))))
        if blamed:
            return blamed
        if rate:
            return Difference(step, found.OTHER_RATE, evidence=rate)
        finding = self._by_timing(step, found.MODEL_REMEMBERS, found.MODEL_VARIES)
        same = "The rows, the batch, the random state and the weights were the same before it."
        return Difference(step, finding, evidence=(same, *self._timing(step)))

    def _of_event(self, step: int) -> Difference:
        blamed: Difference | None
        if self._one_is(events.ArgumentsChanged | events.Replanned):
            blamed = Difference(step, found.OTHER_ARGUMENTS)
        elif not self._one_is(_WRITES_OF_HOOKS | events.SaveBegan) and (
            variable := self._lost_variable(step, step, step + 1)
        ):
            blamed = variable[1]
        elif all(map(_is_of_evaluation, self._events)):
            blamed = Difference(step, found.OTHER_METRICS, evidence=self._losses(step + 1))
        elif self._killed.is_own_loop and self._both_are(events.Logged):
            blamed = None  # a hook's change to a log is an event of its own
        else:
            lost = self._lost_state(step, step, step + 1)
            blamed = lost[1] if lost else self._other_callbacks(step)
        blamed = blamed or Difference(step, found.OTHER_EVENTS)
        return attrs.evolve(blamed, evidence=(*self._both_events(), *blamed.evidence))

    def _other_rate(self, step: int) -> tuple[str, ...]:
        if not (self._parting and self._parting.step == step and self._both_are(events.StepEnded)):
            return ()
        ours, theirs = (event.learning_rate for event in self._events)
        return () if ours == theirs else (f"The learning rate is {theirs!r}, and not {ours!r}.",)

    def _other_batch(self, step: int) -> tuple[int, Difference] | None:
        if (since := self._since(step, lambda inputs: inputs.batch)) is None:
            return None
        finding = self._by_timing(since, found.BATCH_REMEMBERS, found.BATCH_VARIES)
        evidence = ("The same rows gave another batch.", *self._timing(since), *self._losses(step))
        return since, Difference(since, finding, evidence=evidence)

    def _other_draws(self, step: int) -> tuple[int, Difference] | None:
        if not (suspects := self._suspects(lambda inputs: inputs.random, step)):
            return None
        since = suspects[0].since
        evidence = (*self._timing(since), *self._losses(step))
        return since, Difference(since, found.OTHER_DRAWS, _names(suspects), evidence)

    def _lost_state(self, effect: int, *steps: int) -> tuple[int, Difference] | None:
        """Blame the attributes that were the same until a resume, and differ at one of *steps*."""
        if not (lost := [each for each in self._lost(*steps) if self._can_be_author(each.name)]):
            return None
        since, name = lost[0]
        is_exported = name in self._killed.inputs[since].exported
        finding = found.NOT_RESTORED if is_exported else found.NOT_EXPORTED
        evidence = f"{name} was the same until the resume from step {since - 1}."
        return since, Difference(effect, finding, _names(lost), (evidence,))

    def _lost_variable(self, effect: int, *steps: int) -> tuple[int, Difference] | None:
        if not (lost := self.lost_variables(*steps)):
            return None
        since, name = lost[0]
        evidence = f"{name} was the same until the resume from step {since - 1}."
        return since, Difference(effect, found.NOT_A_PART, _names(lost), (evidence,))

    def _other_callbacks(self, step: int) -> Difference | None:
        """No resume lost anything, so name what differs anyway, or else who could have done it."""
        for read in (lambda inputs: inputs.exported, lambda inputs: inputs.attributes):
            suspects = self._suspects(read, step, step + 1)
            if suspects := [each for each in suspects if self._can_be_author(each.name)]:
                return Difference(step, found.CALLBACK_VARIES, _names(suspects))
        names = tuple(filter(self._can_be_author, self._killed.attempts[0].hooks))
        return Difference(step, found.CALLBACK_VARIES, names[:_NAMES_SHOWN]) if names else None

    def _can_be_author(self, name: str) -> bool:
        """A write records its hook and a save its callbacks, which clears all the others."""
        callback, hooks = name.partition(".")[0], self._killed.attempts[0].hooks
        if self._both_are(events.SaveBegan):
            states = (event.stateful_callbacks for event in self._events)
            return callback.partition("#")[0] in strict_json.differing(*states)
        written_in = {each.hook for each in self._events if isinstance(each, _WRITES_OF_HOOKS)}
        authors = [each for each, overridden in hooks.items() if written_in & set(overridden)]
        return not authors or callback in authors

    def _lost(self, *steps: int) -> list[_Suspect]:
        suspects = self._suspects(lambda inputs: inputs.attributes | inputs.exported, *steps)
        return [each for each in suspects if each.since in self._steps_after_resumes]

    def _losses(self, step: int) -> tuple[str, ...]:
        if names := _names(self.lost_variables(step) + self._lost(step)):
            return (f"A resume also lost {', '.join(names)}, which may be behind this.",)
        return ()

    def _suspects(self, read: Callable[[Inputs], dict[str, str]], *steps: int) -> list[_Suspect]:
        """Return the named fingerprints that differ at one of *steps*, the earliest first."""

        def since(step: int, name: str) -> int | None:
            return self._since(step, lambda inputs: read(inputs).get(name))

        onsets: dict[str, int] = {}
        for step in set(steps).intersection(self._steps):
            for name in read(self._unbroken.inputs[step]) | read(self._killed.inputs[step]):
                if (onset := since(step, name)) is not None:
                    onsets[name] = min(onset, onsets.get(name, onset))
        return sorted(_Suspect(onset, name) for name, onset in onsets.items())

    def _since(self, step: int, read: Callable[[Inputs], object]) -> int | None:
        """Return the first step of the unbroken row of differences that reaches *step*."""
        since = None
        while self._differs(step, read):
            since, step = step, step - 1
        return since

    def _differs(self, step: int, read: Callable[[Inputs], object]) -> bool:
        ours, theirs = self._unbroken.inputs.get(step), self._killed.inputs.get(step)
        return ours is not None and theirs is not None and read(ours) != read(theirs)

    def _by_timing(self, step: int, after_resume: Finding, otherwise: Finding) -> Finding:
        return after_resume if step in self._steps_after_resumes else otherwise

    def _timing(self, step: int) -> tuple[str, ...]:
        if step in self._steps_after_resumes:
            return ("This is the first step after a resume.",)
        if all(step < each for each in self._steps_after_resumes):
            return (found.NO_RESUME_BEFORE,)
        return ()

    def _both_events(self) -> tuple[str, ...]:
        ours, theirs = self._events
        return f"Unbroken: {_described(ours, theirs)}", f"Killed: {_described(theirs, ours)}"

    def _both_are(self, kind: Any) -> bool:
        return bool(self._events) and all(isinstance(event, kind) for event in self._events)

    def _one_is(self, kind: Any) -> bool:
        return any(isinstance(event, kind) for event in self._events)


def _latest(causes: list[tuple[int, Difference] | None]) -> Difference | None:
    """What has long differed without effect is the less likely. In a tie, the first is upstream."""
    present = [cause for cause in causes if cause]
    return max(present, key=lambda cause: cause[0])[1] if present else None


def _names(suspects: list[_Suspect]) -> tuple[str, ...]:
    return tuple(each.name for each in suspects[:_NAMES_SHOWN])


def _is_of_evaluation(event: object) -> bool:
    is_its_log = isinstance(event, events.Logged) and event.source == "evaluation"
    return is_its_log or isinstance(event, events.PredictionStepped | events.Evaluated)


def _described(event: Any, other: Any) -> str:
    """Return the event's kind, with the fields that *other* does not share."""
    if event is None:
        return "the end of the history"
    fields = fields_of(event)
    if other is not None and other.kind == event.kind:
        fields = _unlike(fields, fields_of(other))
    text = " ".join([event.kind, *(f"{name}={value!r}" for name, value in fields.items())])
    return text if len(text) <= _EVENT_WIDTH else f"{text[: _EVENT_WIDTH - 3]}..."


def _unlike(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _unlike(value, theirs[name])
        if isinstance(value, dict) and isinstance(theirs.get(name), dict)
        else value
        for name, value in ours.items()
        if name not in theirs or comparable({name: value}) != comparable({name: theirs[name]})
    }

"""`SelfCheck`: finds out whether a resume has come to what the run was before, and says so."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.codec import strict_json
from orchestra.distributed import ProcessGroup
from orchestra.errors import DivergenceError
from orchestra.events.internal import Turn
from orchestra.journal import JournalWriter, Opening, Step, Tails
from orchestra.lifecycle._part import Draft, Driver
from orchestra.lifecycle._redo import Redo, harmless_in
from orchestra.lifecycle._resume import Resume
from orchestra.support import logger

_WEIGHTS_TIME_SHARE = 0.01
_NAMES_SHOWN = 4
_MISSING = "missing"
_NO_SURROUNDINGS = ("git_commit", "orchestra", "timing_keys")
_CAUSES = {
    "rows": "The data or its order has changed.",
    "batch": "The data, or a function that prepares it, has changed or remembers something.",
    "learning rate": "The schedule has changed, or something sets the rate and is not saved.",
    "loss": "The code of the model or the loss has changed, or reads a variable that is not saved.",
    "weights": "The update has changed, reads something unsaved, or is not deterministic.",
}


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return "; ".join(names[:_NAMES_SHOWN]) + f"; and {more} more" * (more > 0)


class SelfCheck:
    """Journals each step's digests, and compares the steps that are done twice, on rank 0."""

    def __init__(
        self,
        hooks: HookAdapter,
        ranks: ProcessGroup,
        driver: Driver,
        journal: JournalWriter,
        digest_weights: Callable[[], int],
        is_outdated: Callable[[Step], bool],
    ) -> None:
        self._hooks, self._ranks, self._driver, self._journal = hooks, ranks, driver, journal
        self._digest_weights, self._is_outdated = digest_weights, is_outdated
        self._redo: Redo | None = None
        self.on_passed: Callable[[], None] = lambda: None
        """Is called once all the steps have matched."""
        self._weights_due = 0.0
        self.until = 0
        """The last step to compare, on every rank. It is 0 once there is a verdict."""
        self._tails: Tails | None = None
        self._earlier: Iterator[Step] = iter(())
        self._batches: list[tuple[Any, ...]] = []
        self._matched = 0
        self._found: tuple[int, str] | None = None
        self._suspects: list[str] = []
        self._waiting = ""
        self._stack, self._listening = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        if self._ranks.leads:  # before the journal's turn, and before any hook changes the weights
            stepped = self._hooks.bus._subscribe(events.StepEnded, self._after_step, Turn.FOLD)
            self._stack.callback(stepped.remove)
        self._stack.push(self._listening)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def follow(self, redo: Redo, arguments: dict[str, Any]) -> None:
        """In place of `begin`: hold the run to the steps of a history."""
        self._redo, self.until, self._arguments = redo, redo.last, arguments
        if self._ranks.leads:
            self._compare_with(redo.steps())

    def begin(
        self, folder: Path, opening: Opening, resume: Resume | None, arguments: dict[str, Any]
    ) -> None:
        """Find the steps to compare with. Without a *resume*, those of attempts from step 0."""
        step, record = self._hooks.fold.state.global_step, resume.record if resume else {}
        self._suspects = [
            f"{name} had changed, and is not exported" for name in record.get("suspects", ())
        ]
        harmless = {*harmless_in(arguments), *(resume.ignored if resume else ())}
        declared = resume and resume.declared_change(harmless)

        def is_alike(earlier: dict[str, Any]) -> bool:
            return harmless.issuperset(_changed(arguments, earlier))

        def find() -> int:
            if not declared:
                self._tails = Tails(folder, opening, step, record.get("tails", []), is_alike)
            return self._tails.last_step if self._tails else 0

        last = self._ranks.from_leader(find)
        self.until = last if last > step else 0
        if self._tails and self.until:
            self._compare_with(takewhile(lambda s: not self._is_outdated(s), self._tails.steps()))
        elif not self.until and (resume or opening.snapshot or self._journal.attempt > 1):
            usual = (
                "Transformers saved it" if opening.snapshot and not resume else "no step was lost"
            )
            self._publish("unchecked", declared or usual, departs=bool(declared))

    def compare_surroundings(self, saved: dict[str, Any], now: dict[str, Any]) -> None:
        names = [name for name in _changed(now, saved) if name not in _NO_SURROUNDINGS]
        if changes := self._ranks.from_leader(lambda: {n: [saved[n], now[n]] for n in names}):
            changed = [f"{name} from {old!r} to {new!r}" for name, (old, new) in changes.items()]
            self._suspects += [f"{each} has changed" for each in changes]
            self.changed(
                changes,
                f"The surroundings have changed: {listed(changed)}. Steps may now round otherwise.",
            )

    def changed(self, changes: dict[str, list[Any]], message: str, *, waits: bool = False) -> None:
        """Report what the run depends on, and the script has changed without declaring it.

        What *waits* is reported after the redone steps, which may say more exactly what differs.
        """
        self._hooks.bus.publish(events.SurroundingsChanged(changes=changes))
        if waits and self.until:
            self._waiting = message
        else:
            self._object(message)

    def compare_loaded(self, mismatches: list[str]) -> None:
        of_ranks = self._ranks.from_each(lambda: mismatches)
        if found := list(dict.fromkeys(chain.from_iterable(of_ranks))):
            self._diverge(
                self._hooks.fold.state.global_step,
                "loaded state",
                f"What was loaded is not what was saved: {listed(found)}. Build these as they "
                "were, and have load_state_dict restore all that state_dict returns.",
            )

    def after_step(self) -> None:
        """Give the verdict if it is due. This comes before any save, while `until` is set."""
        found, self._matched = self._ranks.from_leader(lambda: (self._found, self._matched))
        if found and self._redo:
            if found[1] == _MISSING:
                raise DivergenceError(
                    f"{self._redo.failure}, but the journal has no step {found[0]} to compare with."
                )
            changed = partial(self._redo.suspects, found[0], self._arguments)
            named = self._ranks.from_leader(changed) + self._suspects + _kernels(found[1])
            suspects = f" Suspects: {listed(named)}." * bool(named)
            raise DivergenceError(
                f"{self._redo.failure}, but step {found[0]} differs from the journal's in its "
                f"{found[1]}. {self._redo.remedy}{suspects}"
            )
        if found:
            (step, what), waiting, self._waiting = found, self._waiting, ""
            named = _kernels(what) + self._suspects
            suspects = f" Suspects: {listed(named)}." * bool(named)
            self._diverge(
                step,
                what,
                f"The resumed run diverges from its earlier attempt at step {step}, in its {what}. "
                f"{_CAUSES[what]}{suspects} {waiting}".rstrip(),
            )
        elif self._hooks.fold.state.global_step >= self.until:
            self.conclude(may_raise=True)
            self.on_passed()

    def conclude(self, *, may_raise: bool = False) -> None:
        """All steps so far have matched, and there are no more to compare in this attempt."""
        if self.until and self._matched and not self._found:
            count = f"{self._matched} redone step{'s' * (self._matched != 1)}"
            logger.info(f"{count} matched the earlier attempt.")
            self._publish("matched", None, departs=False)
        elif self.until and may_raise and self._ranks.leads:
            self._publish("unchecked", "a command has changed the redone steps", departs=False)
        self.until, waiting, self._waiting = 0, self._waiting, ""
        self._listening.close()
        if waiting:
            (self._object if may_raise else logger.warning)(waiting)

    def save(self, draft: Draft) -> None:
        if not (draft.is_held or self._hooks.args.save_async):
            self._weights_due = 0.0  # a resume's first step shows most, and the save costs far more
        if self._tails and self.until:
            draft.record["tails"] = self._tails.beyond(draft.step)

    def _compare_with(self, steps: Iterator[Step]) -> None:
        self._earlier = steps
        delivered = self._hooks.bus._subscribe(events.BatchDelivered, self._note_rows, Turn.FOLD)
        self._listening.callback(delivered.remove)

    def _note_rows(self, event: events.BatchDelivered) -> None:
        self._batches.append((event.first, event.count, event.positions))

    def _after_step(self, event: events.StepEnded) -> None:
        earlier = next(self._earlier, None) if self.until and not self._found else None
        batch, weights = self._driver.batch_digest(), None
        is_wanted = earlier and earlier.weights_digest is not None
        if (began := perf_counter()) >= self._weights_due or is_wanted:
            weights = self._digest_weights()
            self._weights_due = began + (perf_counter() - began) / _WEIGHTS_TIME_SHARE
        self._journal.digests = batch, weights
        if earlier and earlier.number == event.step:
            rows, self._batches = self._batches, []
            pairs: dict[str, tuple[Any, Any]] = {
                "rows": (rows, [(b.first, b.count, b.positions) for b in earlier.batches]),
                "batch": (batch, earlier.batch_digest),
                "learning rate": (_number(event.learning_rate), _number(earlier.learning_rate)),
                "loss": (_number(event.loss), _number(earlier.loss)),
                "weights": (weights, earlier.weights_digest),
            }
            differing = (name for name, (now, then) in pairs.items() if then not in (None, now))
            if what := next(differing, None):
                self._found = event.step, what
            else:
                self._matched += 1
        elif self._redo and self.until and not self._found:
            self._found = event.step, _MISSING

    def _diverge(self, step: int, what: str, message: str) -> None:
        self._publish("diverged", what, departs=True, step=step)
        self.until, self._tails = 0, None
        self._listening.close()
        self._object(message)

    def _object(self, message: str) -> None:
        if self._hooks.args.on_divergence == "raise":
            raise DivergenceError(
                f"{message} The checkpoint is as it was: correct the script and run it again, or "
                "accept this with on_divergence='warn'."
            )
        logger.warning(message)

    def _publish(
        self, outcome: Any, reason: str | None, *, departs: bool, step: int | None = None
    ) -> None:
        self._hooks.bus.publish(
            events.ResumeChecked(
                outcome=outcome,
                matched_steps=self._matched,
                step=step,
                reason=reason,
                departs=departs,
            )
        )


def _kernels(what: str) -> list[str]:
    """Return them as a suspect, if they may be why *what* differs."""
    torch = sys.modules.get("torch")
    if what in ("loss", "weights") and torch and torch.cuda.is_initialized():
        is_held = torch.are_deterministic_algorithms_enabled()
        return [] if is_held else ["a GPU's kernels may vary without full_determinism=True"]
    return []


def _changed(now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    """An older release did not record them all."""
    return sorted(strict_json.differing(now, before).keys() & before.keys())


def _number(value: Any) -> float | str | None:
    """Wait for one that is on a device. NaN is to equal NaN."""
    return None if value is None else "nan" if math.isnan(value) else float(value)

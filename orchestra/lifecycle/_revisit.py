"""A revisit: a run in a scratch folder, which takes the real one's steps again."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from orchestra import events
from orchestra.callbacks import PrinterCallback
from orchestra.checkpoint import Checkpoint, CheckpointStore
from orchestra.errors import DamagedCheckpointError, DivergenceError
from orchestra.events.internal import Turn
from orchestra.journal import JOURNAL_NAME, JournalReader, Opening, survey
from orchestra.lifecycle._batch_rows import batch_copy, batch_rows
from orchestra.lifecycle._redo import Redo
from orchestra.lifecycle._signals import Interruption
from orchestra.lifecycle._start import Start
from orchestra.runs import RowTracer, SourceRow, folder_of
from orchestra.support import checks, logger, urls

if TYPE_CHECKING:
    from orchestra.lifecycle._live_run import LiveRun

_REPORTING_MODULES = ("transformers.integrations.", "transformers.utils.notebook")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Revisit:
    """One step of a run, taken again. `Trainer.revisit` returns it.

    Attributes:
        step: Its number, from 1.
        rows: Its source rows, as `Run.rows` gives them.
        batches: Its batches, as the model got them.
        loss: Its loss, which equals the journal's.
        gradients: By the parameters' names, before any clipping.
    """

    step: int
    rows: list[SourceRow]
    batches: list[Any]
    loss: float | None
    gradients: dict[str, Any]
    _losses_of: Callable[[list[Any]], list[float | None]]

    def row_losses(self) -> list[float]:
        """Return the loss of each row of the batches by itself, in their order.

        The model is in evaluation mode for these, so they have no dropout. Call it before the
        weights change again.
        """
        losses = self._losses_of([row for batch in self.batches for row in batch_rows(batch)])
        if None in losses:
            raise ValueError("This run gives no loss for a row by itself. Look at its batches.")
        return [loss for loss in losses if loss is not None]

    def __repr__(self) -> str:
        return f"<Revisit of step {self.step}: {len(self.rows)} rows, loss {self.loss}>"


class Arrived(Interruption):
    def __init__(self, revisit: Revisit) -> None:
        super().__init__("revisit")
        self.revisit = revisit


class Visit:
    """A request, in place of `resume_from_checkpoint`, to redo the steps *first* to *last*."""

    def __init__(self, run: urls.Place, last: int, first: int | None = None) -> None:
        self.folder, self.name = folder_of(run).absolute(), urls.name_of(run)
        self.last = checks.whole("step", last, 1)
        self._first = self.last if first is None else checks.whole("step", first, 1, self.last)
        history = JournalReader(self.folder).history(from_step=self.last - 1)
        line = history.last_step_line()
        if (reached := (line and line.ended_step) or 0) < self.last:
            raise ValueError(f"There is no step {last}: {self.name} has reached step {reached}.")
        self._history = history
        self.before_step: Callable[[LiveRun], None] = lambda run: None
        """Is called as the last step begins."""
        self._gradients: dict[str, Any] = {}

    def through(self, train: Callable[[Any], object], args: Any) -> Revisit:
        """Call `train(self)`, with a scratch folder for whatever callbacks write."""
        own = args.output_dir
        with tempfile.TemporaryDirectory(prefix="orchestra-revisit-") as scratch:
            args.output_dir = scratch
            try:
                train(self)
            except Arrived as arrived:
                return arrived.revisit
            finally:
                args.output_dir = own
        raise self.ended_early()

    def ended_early(self) -> DivergenceError:
        return DivergenceError(
            f"Cannot revisit step {self.last} of {self.name}: training ends before it. Use the "
            "length and the callbacks that the run had."
        )

    def start(self) -> Start:
        """Choose the newest intact save before the first step. Without one, begin at step 0."""
        run = survey.run_id(self.folder) or ""
        opening = Opening(run=run, origin=run)
        saves = [each for each in CheckpointStore(self.folder).saves() if each.step < self._first]
        for save in reversed(saves):
            if self._is_usable(save, run):
                return Start(opening=opening, checkpoint=save)
        return Start(opening=opening)

    def redo(self, step: int) -> Redo:
        return Redo(
            folder=self.folder,
            first=step,
            last=self.last,
            failure=f"Cannot revisit step {self.last} of {self.name}",
            remedy="Use the code, the data, the arguments and the number of ranks that the run "
            "had. If none of those has changed, suspect a kernel that is not deterministic, or "
            "faulty hardware: on this machine, or on the one that trained.",
        )

    def check_initial_weights(self, weights: str | None) -> None:
        lines = JournalReader(self.folder).history().skim(events.AttemptStarted.kind)
        first = next(lines, None)
        if weights and (first and first.data["initial_weights"]) != weights:
            raise DivergenceError(
                f"Cannot revisit step {self.last} of {self.name}: it has no checkpoint before "
                f"step {self._first}, and the model does not have the run's initial weights. Build "
                "the model and the trainer anew, after the same set_seed()."
            )

    @contextmanager
    def attending(self, run: "LiveRun") -> Iterator[None]:
        """Keep trackers and displays out of the run, and watch its last step."""
        handler = run._hooks.handler
        everyone = list(handler.callbacks)
        Path(run.args.output_dir, JOURNAL_NAME).mkdir(parents=True, exist_ok=True)
        with ExitStack() as self._stack:
            self._stack.callback(handler.callbacks.__setitem__, slice(None), everyone)
            reporting = [*handler._guard.trackers, *filter(_reports, everyone)]
            handler.callbacks[:] = [c for c in everyone if all(c is not r for r in reporting)]
            self._run = run
            for kind, note, turn in (
                (events.StepBegan, self._begin, Turn.FOLD),
                (events.StepBegan, self._note_batches, Turn.HANDLE),  # hooks may change those
                (events.StepEnded, self._end, Turn.FOLD),
            ):
                self._stack.callback(run.bus._subscribe(kind, note, turn).remove)
            yield

    def arrive(self) -> None:
        """All steps have matched. Put the weights back, and leave the loop."""
        run = self._run
        self._put_back()
        digest = run._digest_weights()

        def losses_of(rows: list[Any]) -> list[float | None]:
            if run._digest_weights() != digest:
                raise RuntimeError("The weights have changed since the revisit. Revisit it again.")
            try:
                return list(map(run._driver.loss_of, rows))
            except Exception as error:
                error.add_note(
                    "This was for one row by itself. A loss that needs several, as GRPO's does, "
                    "has no row losses: look at the revisit's batches."
                )
                raise

        raise Arrived(
            Revisit(
                step=self.last,
                rows=RowTracer(self._history).rows_of_step(self.last),
                batches=self._batches,
                loss=self._loss,
                gradients=self._gradients,
                losses_of=losses_of,
            )
        )

    def _is_usable(self, save: Checkpoint, run: str) -> bool:
        try:
            return save.is_ours and save.manifest.run == run and bool(save.verify(rank=0))
        except DamagedCheckpointError as error:
            if save.path.exists():  # or a live run has rotated it out
                logger.warning(f"{error} Going back further.")
            return False

    def _begin(self, event: events.StepBegan) -> None:
        if event.step == self.last:
            driver = self._run._driver
            self._put_back = driver.hold_weights()
            self._stack.enter_context(driver.noting_gradients(self._gradients))
            self.before_step(self._run)

    def _note_batches(self, event: events.StepBegan) -> None:
        if event.step == self.last:
            self._batches = batch_copy(self._run._driver.step_batches())

    def _end(self, event: events.StepEnded) -> None:
        if event.step == self.last:
            self._loss = None if event.loss is None else float(event.loss)


def _reports(callback: Any) -> bool:
    names = [(each.__module__, each.__name__) for each in type(callback).__mro__]
    return (
        isinstance(callback, PrinterCallback)
        or getattr(callback, "_shows_history", False)
        or any(
            module.startswith(_REPORTING_MODULES)
            or (
                module == "transformers.trainer_callback"
                and name.startswith(("Progress", "Printer"))
            )
            for module, name in names
        )
    )

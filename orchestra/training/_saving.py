"""Writes a job's checkpoints, and rotates them."""

from pathlib import Path

from orchestra import events
from orchestra.callbacks._states import Exported
from orchestra.checkpoint import _manifest, _writing
from orchestra.checkpoint._contents import WEIGHTS_NAME
from orchestra.checkpoint._store import CheckpointStore, Save, checkpoint_name, resume_name
from orchestra.checkpoint._writing import Contents
from orchestra.core._control import stop_was_requested
from orchestra.core._logging import logger
from orchestra.core._state import is_at_limit, located, relative
from orchestra.journal._writer import JournalWriter
from orchestra.training._exporting import write_extras
from orchestra.training._job import Job


class Saver:
    def __init__(self, job: Job, store: CheckpointStore, journal: JournalWriter, run: str) -> None:
        self._job = job
        self._bench = job.bench
        self._store = store
        self._journal = journal
        self._run = run
        self.stop_is_saved = False
        """Whether the latest save knows that a callback has asked to stop."""

    def save(self) -> None:
        state = self._bench.fold.state
        step, best_step = state.global_step, state.best_global_step
        best = None if best_step is None else checkpoint_name(best_step)
        if best is not None and best_step != step and not (self._store.folder / best).is_dir():
            best = None
        exported = self._job.export_callbacks()
        self._bench.bus.publish(
            events.SaveBegan(step=step, stateful_callbacks=exported.states, best_checkpoint=best)
        )
        save = Save(self._store.folder / checkpoint_name(step), step)
        replaced = save.manifest() if best_step == step and save.path.exists() else None
        self._commit(save.path.name, exported, save_is_pending=True)
        if (
            replaced
            and replaced.files[WEIGHTS_NAME] != _manifest.read(save.path).files[WEIGHTS_NAME]
        ):
            logger.warning(
                f"{save.path.name}, the best checkpoint, was saved again with other weights. "
                "Unless those were evaluated too, best_metric no longer describes it."
            )
        self.finish_save()

    def finish_save(self, *, announce: bool = True) -> None:
        """Do what follows the commit. A run that is resumed from that checkpoint does it again."""
        step = self._bench.fold.state.global_step
        if (limit := self._bench.args.save_total_limit or 0) > 0:
            checkpoints = self._checkpoints()
            spare = [each for each in checkpoints if each.step != step and not self._is_best(each)]
            self._delete(spare[: max(0, len(checkpoints) - limit)])
        saved = events.Saved(step=step, name=checkpoint_name(step))
        if announce:
            self._bench.bus.publish(saved)
        else:
            self._journal.record(saved)

    def leave_resume_point(self) -> None:
        """Make sure that a save of the last step outlives the run, so that a rerun takes none."""
        step = self._bench.fold.state.global_step
        lasting = set(self._store.saves()) - set(self._surplus_at_end())
        args = self._bench.args
        # Only an exact resume repeats the hooks after a checkpoint, and a stop they asked for.
        is_exact = args.restore_callback_states_from_checkpoint is None
        stop_would_be_lost = not is_exact and self._stop_is_requested() and not self.stop_is_saved
        if args.save_strategy != "no" and (
            stop_would_be_lost or all(s.step != step for s in lasting)
        ):
            self._commit(resume_name(step), self._job.export_callbacks(), save_is_pending=False)
        self._delete([save for save in self._store.saves() if save.is_for_resume_only][:-1])

    def locate(self, checkpoint: str) -> Path:
        """Return the path of one that the state names, whatever the working directory is now."""
        name = relative(checkpoint, self._bench.fold.run_folder)
        return Path(located(name, str(self._store.folder)) or checkpoint)

    def keep_only_best(self) -> None:
        self._delete(self._surplus_at_end())

    def _stop_is_requested(self) -> bool:
        state, control = self._bench.fold.state, self._bench.hooks.control
        is_early = control.should_training_stop and not is_at_limit(state)
        return bool(is_early or stop_was_requested(control))

    def _surplus_at_end(self) -> list[Save]:
        checkpoints = self._checkpoints()
        if self._bench.args.save_total_limit == 1 and any(map(self._is_best, checkpoints)):
            return [each for each in checkpoints if not self._is_best(each)]
        return []

    def _checkpoints(self) -> list[Save]:
        return [save for save in self._store.saves() if not save.is_for_resume_only]

    def _is_best(self, save: Save) -> bool:
        best = self._bench.fold.state.best_model_checkpoint
        return best is not None and Path(best).name == save.path.name

    def _delete(self, saves: list[Save]) -> None:
        for save in saves:
            self._store.delete(save)
            self._bench.bus.publish(events.CheckpointDeleted(name=save.path.name))

    def _commit(self, name: str, exported: Exported, *, save_is_pending: bool) -> None:
        job, bench = self._job, self._bench
        state = bench.fold.state
        job.loop.stopwatch.report()
        # The journal reaches the disk first: a checkpoint must never be ahead of it.
        bookmark = self._journal.bookmark()
        self._journal.sync(bookmark)
        snapshot = bench.fold.snapshot()
        self.stop_is_saved = self._stop_is_requested()
        record = {
            "journal": bookmark.to_plain(),
            "save_is_pending": save_is_pending,
            "stop_requested": self.stop_is_saved,
            "arguments": job.arguments,
            "kinds": job.optimization.kinds(),
            "data_identity": job.data_identity,
            "data": job.feed.executor.state(),
            "gradient_norm": job.loop.gradient_norm,
            "callbacks": exported.states,
            "callback_arguments": job.callback_arguments,
            "fold": snapshot,
        }
        parts = {**job.parts(), **({"callbacks": exported.arrays} if exported.arrays else {})}
        contents = (
            Contents.of_weights(bench.backend.weights())
            | Contents.of_parts(parts)
            | Contents.of_record(record)
        )

        def write(folder: Path) -> None:
            write_extras(bench, folder)
            contents.write(folder)
            _writing.seal(folder, run=self._run, step=state.global_step, seq=bookmark.seq)

        self._store.commit(name, write)
        bench.bus.publish(events.CheckpointCommitted(name=name))

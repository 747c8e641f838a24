"""Says what a save holds, what follows it, and which older saves then go."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.callbacks.callback_states import Exported
from orchestra.checkpoint import _manifest
from orchestra.checkpoint._manifest import Manifest
from orchestra.checkpoint._store import CheckpointStore, Save, checkpoint_name, resume_name
from orchestra.core import is_exportable, located, relative
from orchestra.journal import JournalWriter
from orchestra.support import logger
from orchestra.training._committing import Committer
from orchestra.training._job import Job
from orchestra.training._late_hook import LateOnSave
from orchestra.training._snapshot import Pending, Snapshot


class Saver:
    def __init__(
        self, job: Job, store: CheckpointStore, journal: JournalWriter, committer: Committer
    ) -> None:
        self._job = job
        self._bench = job.bench
        self._store = store
        self._journal = journal
        self._late_on_save = LateOnSave(job.bench)
        self.committer = committer
        self.stop_is_saved = False
        """Whether the latest save knows that a callback has asked to stop."""

    def save(self) -> None:
        self.committer.wait()
        state = self._bench.fold.state
        step, best_step = state.global_step, state.best_global_step
        best = None if best_step is None else checkpoint_name(best_step)
        if best is not None and best_step != step:
            best = (
                best
                if self._bench.process_group.from_leader((self._store.folder / best).is_dir)
                else None
            )
        exported = self._job.export_callbacks()
        self._bench.bus.publish(
            events.SaveBegan(step=step, stateful_callbacks=exported.states, best_checkpoint=best)
        )
        save = Save(self._store.folder / checkpoint_name(step), step)
        replaced = save.manifest() if best_step == step and save in self._store.saves() else None
        snapshot, is_late = self.snapshot("save", exported), self._saves_in_background()
        finish = self._finishing(is_late=is_late)

        def then() -> None:
            _warn_if_best_changed(save, replaced)
            finish()

        self._commit(save.path.name, snapshot, then, in_background=is_late)
        self._announce(is_late=is_late)

    def finish_save(self, *, announce: bool) -> None:
        """Do again what followed the commit of the checkpoint that the run is resumed from."""
        is_late = announce and self._saves_in_background()
        finish = self._finishing(is_late=is_late)
        finish()
        if announce:
            self._announce(is_late=is_late)
        else:
            self._journal.record(self._saved_event())

    def snapshot(self, pending: Pending = None, exported: Exported | None = None) -> Snapshot:
        if pending != "evaluation":
            self._job.loop.stopwatch.report()
        exported = exported or self._job.export_callbacks()
        return Snapshot(self._job, self._journal.bookmark(), exported, pending)

    def save_for_resume(
        self, snapshot: Snapshot | None = None, *, in_background: bool = False
    ) -> str:
        """Replace the `resume-` save with one of now, or of the *snapshot*. Return its name."""
        self.committer.wait()
        snapshot = snapshot or self.snapshot()
        name = resume_name(snapshot.step)
        then = partial(self.delete_resume_saves, but=name)
        self._commit(name, snapshot, then, in_background=in_background)
        return name

    def leave_resume_point(self) -> None:
        """Make sure that a save of the last step outlives the run, so that a rerun takes none."""
        self.committer.wait()
        step, args = self._bench.fold.state.global_step, self._bench.args
        lasting = set(self._store.saves()) - set(self._surplus_at_end())
        # Only an exact resume repeats the hooks after a checkpoint, and a stop they asked for.
        is_exact = args.restore_callback_states_from_checkpoint is None
        stop_would_be_lost = (
            not is_exact and self._job.stop_is_requested() and not self.stop_is_saved
        )
        is_resumable = (
            args.save_strategy != "no"
            or args.save_every_seconds
            or args.time_limit_seconds
            or self._resume_saves()
        )
        is_needed = is_resumable and (stop_would_be_lost or all(s.step != step for s in lasting))
        if self._bench.process_group.from_leader(lambda: is_needed):
            self.save_for_resume()
        self._delete(self._resume_saves()[:-1])

    def delete_resume_saves(self, but: str | None = None) -> None:
        self._delete([save for save in self._resume_saves() if save.path.name != but])

    def checkpoints(self) -> list[Save]:
        return [save for save in self._store.saves() if not save.is_for_resume_only]

    def locate(self, checkpoint: str) -> Path:
        """Return the path of one that the state names, whatever the working directory is now."""
        name = relative(checkpoint, self._bench.fold.run_folder)
        return Path(located(name, str(self._store.folder)) or checkpoint)

    def keep_only_best(self) -> None:
        self._delete(self._surplus_at_end())

    def _saves_in_background(self) -> bool:
        """What an exportable callback does in `on_save` is state, so it cannot come later."""
        listeners = self._bench.hooks.handler._overriding("on_save")
        has_to_wait = any(map(is_exportable, listeners))
        return (
            self._bench.args.save_async and not self._bench.process_group.maxima([has_to_wait])[0]
        )

    def _finishing(self, *, is_late: bool) -> Callable[[], None]:
        """Return what follows the commit of this step's checkpoint, as it is decided now."""
        step, limit = self._bench.fold.state.global_step, self._bench.args.save_total_limit or 0
        others = [each for each in self.checkpoints() if each.step != step] if limit > 0 else []
        spare = [each for each in others if not self._is_best(each)]
        on_save = self._late_on_save.prepared() if is_late else lambda: None

        def finish() -> None:
            self._delete(spare[: max(0, len(others) + 1 - limit)])
            on_save()

        return finish

    def _announce(self, *, is_late: bool) -> None:
        self._bench.hooks.defers_on_save = is_late
        self._bench.bus.publish(self._saved_event())

    def _saved_event(self) -> events.Saved:
        step = self._bench.fold.state.global_step
        return events.Saved(step=step, name=checkpoint_name(step))

    def _surplus_at_end(self) -> list[Save]:
        checkpoints = self.checkpoints()
        if self._bench.args.save_total_limit == 1 and any(map(self._is_best, checkpoints)):
            return [each for each in checkpoints if not self._is_best(each)]
        return []

    def _resume_saves(self) -> list[Save]:
        return [save for save in self._store.saves() if save.is_for_resume_only]

    def _is_best(self, save: Save) -> bool:
        best = self._bench.fold.state.best_model_checkpoint
        return best is not None and Path(best).name == save.path.name

    def _delete(self, saves: list[Save]) -> None:
        for save in saves:
            self._store.delete(save)
            self._bench.bus.publish(events.CheckpointDeleted(name=save.path.name))

    def _commit(
        self, name: str, snapshot: Snapshot, then: Callable[[], None], *, in_background: bool
    ) -> None:
        self.stop_is_saved = snapshot.stop_is_requested
        self.committer.commit(name, snapshot, then, in_background=in_background)


def _warn_if_best_changed(save: Save, replaced: Manifest | None) -> None:
    if replaced and _weights_of(replaced) != _weights_of(_manifest.read(save.path)):
        logger.warning(
            f"{save.path.name}, the best checkpoint, was saved again with other weights. "
            "Unless those were evaluated too, best_metric no longer describes it."
        )


def _weights_of(manifest: Manifest) -> dict[str, Any]:
    return {name: entry for name, entry in manifest.files.items() if name.startswith("model")}

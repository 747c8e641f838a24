"""One call of `train()`, from taking the folder's lock to the summary."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from orchestra import events
from orchestra.checkpoint._store import CheckpointStore
from orchestra.core import _generators
from orchestra.core._arrays import fingerprint
from orchestra.core._logging import logger
from orchestra.core._watching import StateWatcher, guarding_counters
from orchestra.journal._writer import JournalWriter
from orchestra.training import _folder, _provenance
from orchestra.training._acting import ControlPolicy
from orchestra.training._evaluation import speed_metrics
from orchestra.training._job import Job
from orchestra.training._resuming import Resumption
from orchestra.training._saving import Saver
from orchestra.training._start import AUTO, Resume, Start, check_request, choose_start
from orchestra.training._workbench import CallbackRestoration


class TrainOutput(NamedTuple):
    """What `Trainer.train` returns."""

    global_step: int
    training_loss: float
    metrics: dict[str, Any]


class Attempt:
    def __init__(
        self,
        job: Job,
        *,
        evaluate: Callable[[], dict[str, Any]],
        load_callbacks: Callable[[CallbackRestoration], None],
    ) -> None:
        self._job = job
        self._bench = job.bench
        self._evaluate = evaluate
        self._load_callbacks = load_callbacks
        self._resumption: Resumption | None = None

    def run(self, resume: Resume) -> TrainOutput:
        bench, folder = self._bench, Path(self._bench.args.output_dir).absolute()
        check_request(resume, folder)
        watcher = StateWatcher(bench.fold, bench.bus)
        with _folder.claimed(folder) as store:
            start = choose_start(resume, store)
            best_model = self._load(start, store, keeps_stop=resume == AUTO)
            with _folder.making_way(store, start, bench):
                if best_model is not None:
                    name = Path(bench.fold.state.best_model_checkpoint or "").name
                    _folder.copy_in(store, best_model, name)
                with _folder.journaling(store, start, bench) as journal, watcher.watching():
                    self._introduce(start, journal, folder)
                    saver = Saver(self._job, store, journal, start.opening.run)
                    return self._train(saver, journal, watcher)

    def run_unrecorded(self) -> None:
        """Train without a folder: no journal and no checkpoints."""
        bench = self._bench
        _generators.seed_all(bench.args.seed)
        with guarding_counters(bench.fold):
            bench.bus.publish(events.TrainBegan(**self._job.plan))
            self._job.loop.run(ControlPolicy(self._job, None, self._evaluate))
            self._end_data()
            bench.bus.publish(events.TrainEnded(step=bench.fold.state.global_step))

    def _end_data(self) -> None:
        self._job.loop.stopwatch.report()
        self._job.feed.executor.stop()

    def _load(self, start: Start, store: CheckpointStore, *, keeps_stop: bool) -> Path | None:
        """Bring the job to its start. Return the best checkpoint if it has to be copied in."""
        _generators.seed_all(self._bench.args.seed)
        if start.checkpoint is None:
            return None
        self._resumption = Resumption(
            self._job, start.checkpoint, start.record, self._load_callbacks, keeps_stop=keeps_stop
        )
        self._resumption.load()
        return self._resumption.best_model_to_copy(store, start.displaced)

    def _introduce(self, start: Start, journal: JournalWriter, folder: Path) -> None:
        bench = self._bench
        weights = None if start.checkpoint else fingerprint(bench.backend.weights())
        if start.initial_weights not in (None, weights):
            logger.warning(
                "The initial weights differ from those of the run's last attempt, so this one "
                "will not repeat it. Call orchestra.set_seed() before building the model."
            )
        bench.bus.publish(
            events.AttemptStarted(
                attempt=journal.attempt,
                step=bench.fold.state.global_step,
                resumed_from=start.checkpoint.name if start.checkpoint else None,
                initial_weights=weights,
                arguments=self._job.arguments,
                environment=_provenance.environment(),
            )
        )
        bench.bus.publish(_provenance.sources_of(self._job.feed, folder))

    def _train(self, saver: Saver, journal: JournalWriter, watcher: StateWatcher) -> TrainOutput:
        job, bench = self._job, self._bench
        started, first_step = time.perf_counter(), bench.fold.state.global_step
        policy = ControlPolicy(job, saver, self._evaluate)
        if self._resumption is None:
            self._begin()
            job.loop.run(policy)
        elif (in_epoch := self._resumption.announce(journal, watcher, saver)) or not policy.stops():
            job.loop.run(policy, in_epoch=in_epoch)
        saver.leave_resume_point()
        self._end_data()
        output = self._summarize(started, first_step)
        if bench.args.load_best_model_at_end:
            policy.load_best_model(saver)
        saver.keep_only_best()
        bench.bus.publish(events.TrainEnded(step=output.global_step))
        return output

    def _begin(self) -> None:
        self._bench.bus.publish(events.TrainBegan(**self._job.plan))
        self._job.check_storable()
        if self._bench.args.eval_on_start:
            self._evaluate()

    def _summarize(self, started: float, first_step: int) -> TrainOutput:
        fold = self._bench.fold
        step = fold.state.global_step
        loss = fold.settled().total_loss / max(step, 1)
        speed = speed_metrics("train", started, self._job.loop.rows_trained, step - first_step)
        metrics = {**speed, "total_flos": fold.state.total_flos, "train_loss": loss}
        self._bench.log(metrics, "summary")
        return TrainOutput(step, loss, metrics)

"""One call of `train()`, from taking the folder's lock to the summary."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, NamedTuple

from orchestra import events
from orchestra.checkpoint._store import CheckpointStore
from orchestra.codec.arrays import fingerprint
from orchestra.core import StateWatcher, guarding_counters
from orchestra.journal import JournalWriter
from orchestra.rng import global_rng
from orchestra.support import logger
from orchestra.training import _folder, _provenance
from orchestra.training._acting import ControlPolicy
from orchestra.training._agreeing import AgreeingPolicy
from orchestra.training._committing import Committer
from orchestra.training._evaluation import speed_metrics
from orchestra.training._guarding import Rollback, guard_of, guarding
from orchestra.training._job import Job
from orchestra.training._needed import checkpoints_to_copy
from orchestra.training._preemption import Preemption
from orchestra.training._resuming import Resumption
from orchestra.training._saving import Saver
from orchestra.training._signals import Signals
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
        self._rollbacks: list[dict[str, Any]] = []
        self._signals = Signals()
        self._called_at = monotonic()
        self._began_at = 0.0
        self._first_step = 0

    def run(self, resume: Resume) -> TrainOutput:
        bench, process_group = self._bench, self._bench.process_group
        folder = process_group.from_leader(Path(bench.args.output_dir).absolute)
        store = CheckpointStore(folder, is_own=process_group.leads)
        guard_of(self._job)
        self._job.check_ranks_match()
        with ExitStack() as stack:

            def claim() -> Start:
                check_request(resume, folder)
                stack.enter_context(_folder.claimed(store))
                return choose_start(resume, store)

            def make_way() -> None:
                needed = {}
                if self._resumption:
                    keeps_best = not self._resumption.judges_anew()
                    needed = checkpoints_to_copy(self._job, start, store, keeps_best=keeps_best)
                stack.enter_context(_folder.making_way(store, start, bench))
                for name, checkpoint in needed.items():
                    _folder.copy_in(store, checkpoint, name)

            start = process_group.from_leader(claim)
            global_rng.seed_all(bench.args.seed if process_group.leads else bench.seed_for("model"))
            self._load(start, self._load_callbacks, keeps_stop=resume == AUTO)
            self._first_step = bench.fold.state.global_step
            stack.enter_context(self._signals.deferred())
            process_group.from_leader(make_way)
            while True:
                try:
                    output = self._train_from(start, store)
                    break
                except Rollback as rollback:
                    start = self._roll_back(rollback, store)
        if process_group.size > 1:
            global_rng.restore(process_group.from_leader(global_rng.capture))
        return output

    def run_unrecorded(self) -> None:
        """Train without a folder: no journal and no checkpoints."""
        bench = self._bench
        global_rng.seed_all(bench.args.seed)
        with guarding_counters(bench.fold), guarding(self._job, None):
            bench.bus.publish(events.TrainBegan(**self._job.plan))
            self._job.loop.run(ControlPolicy(self._job, self._evaluate))
            self._end_data()
            bench.bus.publish(events.TrainEnded(step=bench.fold.state.global_step))

    def _end_data(self) -> None:
        self._job.loop.stopwatch.report()
        self._job.feed.executor.stop()

    def _load(
        self, start: Start, load_callbacks: Callable[[CallbackRestoration], None], **how: bool
    ) -> None:
        if start.checkpoint:
            _folder.await_checkpoint(self._bench.process_group, start.checkpoint)
            self._resumption = Resumption(
                self._job, start.checkpoint, start.record, load_callbacks, **how
            )
            self._bench.process_group.from_each(self._resumption.load)

    def _roll_back(self, rollback: Rollback, store: CheckpointStore) -> Start:
        process_group, self._rollbacks = self._bench.process_group, rollback.rollbacks
        start = process_group.from_leader(lambda: choose_start(rollback.checkpoint, store))
        self._load(start, self._bench.restore_in_place, keeps_stop=False, is_rollback=True)
        process_group.from_leader(lambda: _folder.set_aside(store, start))
        return start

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
        if bench.process_group.leads:
            bench.bus.publish(_provenance.sources_of(self._job.feed, folder))

    def _train_from(self, start: Start, store: CheckpointStore) -> TrainOutput:
        job, bench = self._job, self._bench
        watcher = StateWatcher(bench.fold, bench.bus)
        with _folder.journaling(store, start, bench) as journal, ExitStack() as stack:
            stack.enter_context(watcher.watching())
            self._introduce(start, journal, store.folder)
            _folder.check_is_shared(bench.process_group, store, journal)
            committer = stack.enter_context(Committer(bench, store, journal, start.opening.run))
            saver = Saver(job, store, journal, committer)
            preemption = Preemption(bench, saver, self._signals, self._called_at)
            stack.enter_context(preemption.watching())
            stack.enter_context(guarding(job, saver))
            evaluate = partial(preemption.evaluate, self._evaluate)
            policy = ControlPolicy(job, evaluate, saver.save, preemption.between_steps)
            if bench.process_group.size > 1:
                policy = AgreeingPolicy(job, evaluate, saver.save, preemption)
                stack.enter_context(policy.listening())
            self._began_at = self._began_at or perf_counter()
            if self._resumption is None:
                self._begin(policy, preemption)
                job.loop.run(policy)
            else:
                in_epoch = self._resumption.announce(journal, watcher, saver)
                self._go_on(self._resumption, policy, preemption, in_epoch=in_epoch)
            return self._end(policy, saver)

    def _begin(self, policy: ControlPolicy, preemption: Preemption) -> None:
        self._bench.bus.publish(events.TrainBegan(**self._job.plan))
        self._job.check_storable()
        if self._bench.args.eval_on_start:
            preemption.evaluate_on_start(self._evaluate)
        policy.agree()
        preemption.before_steps()

    def _go_on(
        self,
        resumption: Resumption,
        policy: ControlPolicy,
        preemption: Preemption,
        *,
        in_epoch: bool,
    ) -> None:
        for fields in self._rollbacks[len(self._bench.fold.progress.rollbacks) :]:
            self._bench.bus.publish(events.RolledBack(**fields))
        policy.agree()
        preemption.before_steps()
        if resumption.evaluation_is_pending:
            policy.act()
        if in_epoch or not policy.stops():
            self._job.loop.run(policy, in_epoch=in_epoch)

    def _end(self, policy: ControlPolicy, saver: Saver) -> TrainOutput:
        saver.leave_resume_point()
        self._end_data()
        output = self._summarize()
        if self._bench.args.load_best_model_at_end:
            policy.load_best_model(saver)
        self._bench.process_group.from_leader(saver.keep_only_best)
        self._bench.bus.publish(events.TrainEnded(step=output.global_step))
        return output

    def _summarize(self) -> TrainOutput:
        fold = self._bench.fold
        step = fold.state.global_step
        loss = fold.settled().total_loss / max(step - fold.progress.rejected_steps, 1)
        speed = speed_metrics(
            "train", self._began_at, self._job.loop.rows_trained, step - self._first_step
        )
        metrics = {**speed, "total_flos": fold.state.total_flos, "train_loss": loss}
        self._bench.log(metrics, "summary")
        return TrainOutput(step, loss, metrics)

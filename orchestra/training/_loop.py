"""The one loop of the Trainer and of hapi. It builds a run's parts, and drives its `LiveRun`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from numbers import Real
from time import perf_counter
from typing import Any, NamedTuple

from orchestra import events
from orchestra.backends import JaxModel, NumpyModel
from orchestra.callbacks import RunStyleAdapter
from orchestra.core import RunArguments, RunCallback, batches_a_step, is_at_limit, watched_metric
from orchestra.dataset.internal import Node, warn_of_hopeless_waits
from orchestra.errors import PipelineError
from orchestra.lifecycle import (
    CallbackStates,
    Driver,
    Found,
    LiveRun,
    Part,
    ResumeRequest,
    UserParts,
    judge,
    sources_described,
    speed_metrics,
    watched_value,
)
from orchestra.rng import global_rng
from orchestra.state import FoundState, Search, mark_as_cache
from orchestra.support import logger
from orchestra.training._batches import Batches, SizedBatch
from orchestra.training._data import DataPlace, Feedback
from orchestra.training._evaluation import Evaluator
from orchestra.training._guard import Guard, Rollback, guard_of
from orchestra.training._model import ComputedWeights, TrainedModel
from orchestra.training._rank_feed import feed_of
from orchestra.training._run_length import RunLength
from orchestra.training._step import Step

for kind in (NumpyModel, JaxModel):
    mark_as_cache(kind, "params")  # they are saved as its weights


class TrainOutput(NamedTuple):
    """What `Trainer.train` returns."""

    global_step: int
    training_loss: float
    metrics: dict[str, Any]


class Loop(Driver):
    """Its counters are in the fold, so it goes on from wherever a resume has put that."""

    _output: TrainOutput

    def __init__(
        self,
        evaluator: Evaluator,
        callbacks: CallbackStates,
        batches: Batches,
        model: TrainedModel,
        *,
        plan: dict[str, Any],
        resume: ResumeRequest,
        eval_data: Sequence[Any] = (),
        parts: Mapping[str, Any] | None = None,
        roots: Mapping[str, Any] | None = None,
        found: FoundState | None = None,
        has_folder: bool = True,
    ) -> None:
        """Changed state is searched for in the model and the *roots*, or goes on from *found*."""
        self._roots, self.found = roots or {}, found
        self._datasets = [batches.dataset, *eval_data]
        hooks = self.hooks = evaluator.hooks
        self._evaluator, self._ranks, self._model, self._plan = (
            evaluator,
            evaluator.ranks,
            model,
            plan,
        )
        self._fold, self._publish = hooks.fold, hooks.bus.publish
        self._user_parts = UserParts(parts or {}, self._ranks.rank, model.parameters())
        self.feed = feed_of(batches, hooks.bus, eval_data)
        evaluator.data.reset(eval_data)
        evaluator.weights = model.evaluated
        self._place = DataPlace(self.feed, hooks)
        self._length = RunLength(hooks, self.feed, model, plan)
        self.run = LiveRun._driven_by(
            self, hooks, self._ranks, callbacks, resume, has_folder=has_folder
        )
        self.step = Step(hooks, model, self.feed)
        self._run_style: RunStyleAdapter | None = None
        self._rollbacks: list[dict[str, Any]] = []
        hooks.handler.optimizer, hooks.handler.lr_scheduler = model.optimizer, model.scheduler
        hooks.handler.train_dataloader, hooks.handler._step_value = batches, self.step.value_for

    def train(
        self,
        evaluate: Callable[[], dict[str, Any]],
        arguments: RunArguments,
        element: Callable[[list[Any]], Any],
        outputs: Callable[[float], Any],
    ) -> TrainOutput:
        """Train to the end. But for *evaluate*, the arguments are those of `RunStyleAdapter`."""
        hooks, ranks, executor = self.hooks, self._ranks, self.feed.executor
        self._evaluate = evaluate
        callbacks: list[Any] = hooks.handler.callbacks
        with ExitStack() as stack:
            stack.push(self._stop_pipeline)
            warn_of_hopeless_waits(executor.plan, batches_a_step(hooks.args), callbacks)
            if listeners := [each for each in callbacks if isinstance(each, RunCallback)]:
                self._run_style = RunStyleAdapter(
                    listeners,
                    arguments,
                    element=lambda: element(self.step_batches()),
                    outputs=outputs,
                )
                stack.enter_context(self._run_style.listening(hooks))
            if guard := guard_of(hooks, executor.plan):
                self.may_roll_back = guard.action == "rollback"
                self.step.guard = stack.enter_context(Guard(guard, self.run, self.feed))
            self._place.check_ranks_match(ranks, self._plan)
            stack.enter_context(self.feed.agreeing_on_knobs(hooks.bus))
            with self.run:
                self._take_steps()
        if ranks.size > 1:  # what the script draws next, such as a split, must be the same on all
            global_rng.restore(ranks.from_leader(global_rng.capture))
        return self._output

    def _take_steps(self) -> None:
        while True:
            try:
                return self._go_on()
            except Rollback as rollback:
                self._rollbacks = rollback.rollbacks
                self.run._roll_back(rollback, rollback.checkpoint)

    def _go_on(self) -> None:
        """Go on from step 0, or from the checkpoint that the run has loaded."""
        run, fold, resume = self.run, self._fold, self.run._resume
        if run._has_folder and self._ranks.leads:
            unit = "batch" if self.feed.batches._are_ready_made else "row"
            self._publish(sources_described(self.feed.executor.sources, unit, run._store.folder))
        in_epoch = False
        if resume:
            goes_on = not resume.stays_stopped and not is_at_limit(fold.state)
            if in_epoch := fold.progress.in_epoch or (goes_on and not fold.progress.epoch_complete):
                self._publish(events.EpochResumed(index=fold.progress.epoch_index))
            run._go_on()
            if in_epoch and goes_on:
                self._place.announce_restart()
            for fields in self._rollbacks[len(fold.progress.rollbacks) :]:
                self._publish(events.RolledBack(**fields))
        elif self.hooks.args.eval_on_start:
            self._evaluator.leavably(self._evaluate, run, saves=False)
        run._before_steps()
        if resume and resume.evaluation_is_pending:
            run._act()
        going = self._finish_epoch(resumed=True) if in_epoch else not (resume and self._stops())
        while going and self._has_epochs_left():
            index = fold.progress.epoch_index + 1
            self.feed.executor.go_to_epoch(index)
            self._publish(events.EpochBegan(index=index))
            going = self._finish_epoch()

    def _finish_epoch(self, *, resumed: bool = False) -> bool:
        """Take the epoch's remaining steps and close it. Return whether training goes on."""
        run, index, is_cut_short = self.run, self._fold.progress.epoch_index, self.step.is_cut_short
        # A checkpoint is written before the stop flags are read, so a resume reads them first.
        going = not (resumed and is_cut_short())
        while (going or self._length.may_have_more()) and (batches := self._fetch(index)):
            if not going:
                self._length.extend()
            if self.step.take(batches):
                run._act()
            if going := not is_cut_short():
                run._between_steps()
        was_empty = going and self._fold.progress.steps_in_epoch == 0
        if was_empty:
            self._report_empty_epoch(index)
        ran_out = self.feed.executor.epoch > index
        epoch = index + 1.0 if ran_out else self._fold.state.epoch
        is_at_end = epoch >= index + 1 and not self._length.is_past_claimed_end()
        complete = ran_out or is_at_end or bool(self.hooks.control.should_epoch_stop)
        if ran_out:
            self._length.after_whole_epoch()
        if complete:
            self.feed.executor.leave_epoch()
        self._publish(events.EpochEnded(index=index, epoch=float(epoch), complete=complete))
        run._act()
        if going := not (was_empty or self._stops()) and self._has_epochs_left():
            run._between_steps()
        return going

    def _fetch(self, epoch: int) -> list[SizedBatch]:
        asked_at = perf_counter()
        if self.step.guard:
            self.step.guard.before_fetch()
        self.feed.digest = 0
        batches = self.feed.take(epoch, self.step.accumulation)
        self.run._stopwatch.note_wait(asked_at, for_step=bool(batches))
        return batches

    def _stops(self) -> bool:
        return bool(self.hooks.control.should_training_stop)

    def _has_epochs_left(self) -> bool:
        state, index = self._fold.state, self._fold.progress.epoch_index
        return index + 1 < state.num_train_epochs and not is_at_limit(state)

    def _report_empty_epoch(self, index: int) -> None:
        if index == 0:
            raise ValueError(
                "train_dataset is empty: its first pass gave no batch. Check the source, and "
                "that it has a whole batch if dataloader_drop_last is set."
            )
        logger.warning(
            f"Training ends at step {self._fold.state.global_step}: train_dataset gave no batch "
            f"in its pass number {index + 1}. An iterator can be read only once; give an "
            "iterable, or a function that returns a new iterator."
        )

    def _stop_pipeline(self, error_type: type[BaseException] | None, *_: object) -> None:
        # An error of a ds_end hook is not to hide the one under way.
        with suppress(PipelineError) if error_type else nullcontext():
            self.feed.executor.stop()

    # As the run's driver

    def plan(self) -> dict[str, Any]:
        return self._length.plan()

    def seed(self) -> int:
        seed = self.hooks.args.seed
        return seed if self._ranks.leads else self._ranks.own_seed(seed, "model")

    def parts(self, callbacks: Part, generators: Part) -> list[Part]:
        feedback = Feedback(self.feed, self._run_style)
        trained = [self._model, self._user_parts, self._found_part()]
        return [
            self._place,
            self._length,
            *trained,
            self._evaluator.data,
            callbacks,
            generators,
            feedback,
            ComputedWeights(self._model, leads=self._ranks.leads),
        ]

    def _found_part(self) -> Found:
        model, live, args = self.hooks.handler.model, self._user_parts.live, self.hooks.args
        updaters = {"optimizer": self._model.optimizer, "scheduler": self._model.scheduler}
        saved = [model, *updaters.values(), *live.everything()]
        if isinstance(model, NumpyModel | JaxModel):
            saved.append(model.params)
        self.apart = [*saved, *self._datasets, *self._model.parameters()]
        if self.found is None:
            roots = {
                "model": model,
                **{k: v for k, v in updaters.items() if not v.__module__.startswith("orchestra.")},
                **self._roots,
                **live.objects(),
            }
            apart = [*self.hooks.handler.callbacks, *self._datasets]
            self.found = FoundState(Search(roots, saved, apart, args.output_dir))
        return Found(self.found, args, self._ranks)

    def __enter__(self) -> None:
        self._began_at = perf_counter()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            return
        run, fold, began_at, first_step = self.run, self._fold, self._began_at, self.run._first_step
        if run._has_folder:
            run._leave_resume_point()
        run._stopwatch.report()
        self.feed.executor.stop()
        step = fold.state.global_step
        loss = fold.settled().total_loss / max(step - fold.progress.rejected_steps, 1)
        speed = speed_metrics("train", began_at, self.step.rows_trained, step - first_step)
        metrics = {**speed, "total_flos": fold.state.total_flos, "train_loss": loss}
        self._output = TrainOutput(step, loss, metrics)
        if run._has_folder:
            self.hooks.log(metrics, "summary")
        self._model.evaluated.end_training()
        self._warn_of_unevaluated_steps()
        run._end()

    def _warn_of_unevaluated_steps(self) -> None:
        args, state = self.hooks.args, self._fold.state
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            return
        name, last = watched_metric(args), state.global_step
        scored = next((e.get("step", 0) for e in reversed(state.log_history) if name in e), last)
        if scored < last:
            logger.warning(
                f"The last evaluation was at step {scored} of {last}, so load_best_model_at_end "
                "discards the steps after it unevaluated. To have them compete, choose eval_steps "
                f"and save_steps that divide {last}, or set control.should_evaluate in the last "
                "step's on_step_end."
            )

    def log(self) -> bool:
        if not self._fold.progress.unlogged_steps:
            return False
        progress = self._fold.settled()
        logs = {
            "loss": progress.unlogged_loss / progress.unlogged_steps,
            "grad_norm": self._model.measured_norm(),
            "learning_rate": progress.learning_rate,
        }
        self.hooks.log(logs, "training")
        return True

    def evaluate(self) -> None:
        self._model.measured_norm()  # which frees the gradients
        self._evaluator.data.forget_latest()
        # Holding the user's parts as they were before each evaluation would take a copy of them.
        is_leavable = self.run._has_folder and not self._user_parts
        leavably = partial(self._evaluator.leavably, self._evaluate, self.run, saves=True)
        metrics = leavably() if is_leavable else self._evaluate()
        if self._ranks.size > 1:  # an override may have added values that differ from rank to rank
            sendable = {name: v if isinstance(v, Real) else repr(v) for name, v in metrics.items()}
            metrics = self._ranks.from_leader(lambda: sendable)
        if self.run._has_folder:
            self._evaluator.data.compare(self.run)
        value = watched_value(self.hooks.args, metrics)
        self._model.after_evaluation(value)
        judge(self.hooks, value)

    def step_batches(self) -> list[Any]:
        return [batch for batch, _ in self.step.batches]

    def batch_digest(self) -> int:
        return self.feed.digest

    def data_plans(self) -> list[Node]:
        return [self.feed.executor.plan]

    def agreed_numbers(self) -> list[int]:
        return self.feed.agreed_numbers()

    def reconcile(self, are_alike: list[bool]) -> None:
        self.feed.reconcile(are_alike)

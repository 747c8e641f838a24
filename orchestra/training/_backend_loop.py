"""The loop of the Trainer and of hapi, whose steps a backend takes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from time import perf_counter
from typing import Any, NamedTuple

from orchestra.backends import JaxModel, NumpyModel
from orchestra.callbacks import RunStyleAdapter
from orchestra.core import RunArguments, RunCallback, batches_a_step, watched_metric
from orchestra.dataset.internal import warn_of_hopeless_waits
from orchestra.lifecycle import (
    CallbackStates,
    Found,
    Part,
    ResumeRequest,
    UserParts,
    judge,
    speed_metrics,
    watched_value,
)
from orchestra.rng import global_rng
from orchestra.state import FoundState, Search, mark_as_cache
from orchestra.support import logger
from orchestra.training._batches import Batches
from orchestra.training._data import DataPlace, Feedback
from orchestra.training._evaluation import Evaluator
from orchestra.training._guard import Guard, guard_of
from orchestra.training._invariant_step import InvariantStep
from orchestra.training._loop import Loop
from orchestra.training._model import ComputedWeights, TrainedModel
from orchestra.training._rank_feed import feed_of
from orchestra.training._run_length import RunLength
from orchestra.training._step import Step

for kind in (NumpyModel, JaxModel):
    mark_as_cache(kind, "params")  # they are saved as its weights


class TrainOutput(NamedTuple):
    """What `Trainer.train` returns.

    Attributes:
        global_step: How many steps the run has taken, across resumes.
        training_loss: The mean loss of those steps.
        metrics: The last log, with `train_loss` and the timings.
    """

    global_step: int
    training_loss: float
    metrics: dict[str, Any]


class BackendLoop(Loop):
    step: Step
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
        self._roots, self._given_parts, self.found = roots or {}, parts, found
        self._datasets = [batches.dataset, *eval_data]
        hooks, ranks = evaluator.hooks, evaluator.ranks
        self._evaluator, self._model, self._plan = evaluator, model, plan
        self._user_parts = UserParts(parts or {}, ranks.rank, model.parameters())
        feed = feed_of(batches, hooks.bus, eval_data, batches_a_step(hooks.args))
        evaluator.data.reset(eval_data)
        evaluator.weights = model.evaluated
        place, length = DataPlace(feed, hooks), RunLength(hooks, feed, model, plan)
        super().__init__(hooks, ranks, callbacks, place, length, resume, has_folder=has_folder)
        kind = InvariantStep if hooks.args.rank_invariant else Step
        self.step, self._act = kind(hooks, model, feed, self.run._orders), self.run._act
        self._evaluates = any(each is not None for each in eval_data) or evaluator.is_overridden
        self._run_style: RunStyleAdapter | None = None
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

    def _evaluate_first(self) -> None:
        self._evaluator.leavably(self._evaluate, self.run, saves=False)

    # As the run's driver

    def seed(self) -> int:
        args = self.hooks.args
        is_shared = self._ranks.leads or args.rank_invariant
        return args.seed if is_shared else self._ranks.own_seed(args.seed, "model")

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
        apart = [*self.hooks.handler.callbacks, *self._datasets]
        if isinstance(self.step, InvariantStep):
            of_passes = {"model": model, **self._roots, "parts": self._given_parts}
            collator = of_passes.pop("data_collator", None)  # it may be at work on a thread
            self.step.watch(of_passes, collator, [*apart, *updaters.values()])
        if self.found is None:
            roots = {
                "model": model,
                **{k: v for k, v in updaters.items() if not v.__module__.startswith("orchestra.")},
                **self._roots,
                **live.objects(),
            }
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

    def begin_as_in_format_1(self) -> None:
        self.feed.executor.begin_as_in_format_1()
        self._length.begin_as_in_format_1()
        self._evaluator.data.weighs_by_labels = False

    def loss_of(self, batch: Any) -> float | None:
        backend = self._model.backend
        with global_rng.separate_stream(0), backend.evaluating(0):
            return backend.evaluate(backend.prepare(batch), loss=True, outputs=False).loss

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

"""The one loop, with an adopted trainer's own step and its own flow of logs, scores and saves."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.neftune import deactivate_neftune
from transformers.trainer_utils import TrainOutput, speed_metrics

from orchestra import events
from orchestra.callbacks import HookAdapter, callback_states
from orchestra.checkpoint import Checkpoint
from orchestra.codec.arrays import fingerprint
from orchestra.distributed import ProcessGroup
from orchestra.events.internal import mark_as_timing
from orchestra.integrations._transformers.carrying_on import carry_on
from orchestra.integrations._transformers.checkpoints import Checkpoints
from orchestra.integrations._transformers.feed import LoaderFeed, LoaderPlace, drawing_by_place
from orchestra.integrations._transformers.model import AdoptedModel
from orchestra.integrations._transformers.private import Private
from orchestra.integrations._transformers.step import AdoptedStep
from orchestra.lifecycle import (
    CallbackStates,
    Found,
    Interruption,
    Part,
    ResumeRequest,
    UserParts,
    warn_of_rearranged_buckets,
)
from orchestra.rng import global_rng
from orchestra.state import FoundState, Search, is_of_library
from orchestra.training import Loop, RunLength

_TIMINGS = ("train_tokens_per_second", "step_time")
_OF_MEMORY = [
    *(f"before_init_mem_{device}" for device in ("cpu", "gpu")),
    *(
        f"{stage}_mem_{device}_{kind}_delta"
        for stage in ("init", "train", "eval", "test")
        for device in ("cpu", "gpu")
        for kind in ("alloc", "peaked")
    ),
]


class AdoptedLoop(Loop):
    step: AdoptedStep
    feed: LoaderFeed
    _model: AdoptedModel
    _rounds_epochs_up = False
    is_acting = is_ending = has_loaded_best = _is_pruned = False

    def __init__(
        self,
        calls: Private,
        hooks: HookAdapter,
        ranks: ProcessGroup,
        callbacks: CallbackStates,
        request: ResumeRequest,
        parts: Mapping[str, Any] | None,
        found: FoundState | None,
    ) -> None:
        self._calls, self._trainer, self._callbacks = calls, calls.trainer, callbacks
        trainer, self.found = calls.trainer, found
        mark_as_timing(*_TIMINGS, *(() if trainer.args.skip_memory_metrics else _OF_MEMORY))
        trainer.accelerator.free_memory()
        loader = trainer.get_train_dataloader()
        epochs, *_, epoch_length, max_steps = trainer.set_initial_training_values(
            trainer.args, loader
        )
        self._planned = transformers.TrainerState(is_hyper_param_search=calls.trial is not None)
        self._planned.compute_steps(trainer.args, max_steps)
        self._planned.init_training_references(trainer, max_steps, epochs, calls.trial)
        _keep_buckets(trainer, ranks)
        self._wrapped, loader = calls.prepare(max_steps, loader)
        warn_of_rearranged_buckets(
            ranks, "set ddp_find_unused_parameters=True, and leave ddp_static_graph off"
        )
        model = self._model = AdoptedModel(trainer, hooks, max_steps)
        feed = LoaderFeed(trainer, loader, model.backend, ranks, epoch_length)
        names = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
        plan = {name: int(getattr(self._planned, name)) for name in names}
        plan["train_batch_size"] = calls.batch_size
        length = RunLength(hooks, feed, model, plan, trusts_len=True)
        super().__init__(hooks, ranks, callbacks, LoaderPlace(feed, hooks), length, request)
        self.step = AdoptedStep(calls, hooks, ranks, feed, model, self._wrapped, self.run._orders)
        self._evaluates = trainer.eval_dataset is not None
        self.checkpoints = Checkpoints(calls, self.run, model, self._digest)
        self._user_parts = UserParts(parts or {}, ranks.rank, model.parameters())
        self._act, hooks.handler._step_value = self._follow_flow, self.step.value_for
        # The script has set it last, perhaps for each rank: a sampler of completions needs that.
        self._seed = torch.initial_seed() % 2**32

    def train(self) -> Any:
        pruning: Exception | None = None
        with ExitStack() as stack:
            stack.callback(self._leave_trainer)
            stack.push(self._stop_pipeline)
            stack.enter_context(drawing_by_place(self._trainer.data_collator))
            stack.callback(self.hooks.bus.subscribe(events.AttemptStarted, self._name_trial).remove)
            with self.run:
                try:
                    self._take_steps()
                except Exception as error:
                    if not self._is_pruned:
                        raise
                    pruning = error  # the run ends in good order first
        if pruning:
            raise pruning
        return self._output

    def prune(self) -> None:
        """The search gives up on this trial, and is about to raise."""
        self._is_pruned = True
        self.hooks.request_stop("hyperparameter_search")
        self._publish(events.TrainEnded(step=self._fold.state.global_step))

    def _name_trial(self, _: events.AttemptStarted) -> None:
        if self._planned.is_hyper_param_search:
            for name in ("is_hyper_param_search", "trial_name", "trial_params"):
                setattr(self._fold.state, name, getattr(self._planned, name))

    def _follow_flow(self) -> None:
        run, progress = self.run, self._fold.progress
        if run._check.until:
            run._check.after_step()
        # Transformers' log is a collective, so one rank's wish for it has to reach the others.
        if self._ranks.size > 1 and self._ranks.maxima([bool(self.hooks.control.should_log)])[0]:
            self.hooks.set_flags(should_log=True)
        run._agree()
        has_stepped = progress.steps_in_epoch > 0
        norm, rate = (
            (torch.tensor(self._model.measured_norm(), dtype=torch.float64), progress.learning_rate)
            if has_stepped
            else (None, None)
        )
        control = self.hooks.control
        is_due = control.should_log or control.should_evaluate or control.should_save
        self.is_acting = True
        try:
            self._calls.log_evaluate_and_save(
                self._wrapped, progress.epoch_index, self._began_at, norm, rate
            )
        finally:
            self.is_acting = False
        self.checkpoints.check_unchanged()
        if is_due:
            run._agree()
        run._redoing.go_past_stop()

    def _evaluate_first(self) -> None:
        self._calls.evaluate()

    def _digest(self) -> str:
        assert self.found
        found = self.found.pack(self.found.search.changes())
        state = self._fold.snapshot(logs=False)["state"], len(self._fold.state.log_history)
        return fingerprint([self.run._digest_weights(), global_rng.capture(), found, state])

    def _leave_trainer(self) -> None:
        trainer = self._trainer
        self.feed.close()
        if trainer.neftune_noise_alpha is not None:
            deactivate_neftune(trainer.model, trainer.neftune_hook_handle, trainer.accelerator)
        trainer.is_in_train = False

    # As the run's driver

    def seed(self) -> int:
        return self._seed

    def parts(self, callbacks: Part, generators: Part) -> list[Part]:
        trained = [self._model, self.step, self._user_parts, self._found_part()]
        return [self._place, self._length, *trained, callbacks, generators]

    def _found_part(self) -> Found:
        trainer, live, args = self._trainer, self._user_parts.live, self.hooks.args
        updaters = {"optimizer": self._model.optimizer, "scheduler": self._model.scheduler}
        saved = [trainer.model, *updaters.values(), *live.everything()]
        evaluated = trainer.eval_dataset
        datasets = [trainer.train_dataset, self.feed.batches.dataset, evaluated]
        datasets += evaluated.values() if isinstance(evaluated, dict) else ()
        callbacks = self.hooks.handler.callbacks
        searched = _stateless_by_name(callbacks, trainer)
        self.apart = [*saved, *datasets, *self._model.parameters(), *searched.values()]
        if self.found is None:
            roots = {
                "model": trainer.model,
                "model_wrapped": self._wrapped,
                **updaters,
                "data_collator": trainer.data_collator,
                "trainer": trainer,
                **searched,
                **live.objects(),
            }
            apart = [*callbacks, *datasets, trainer.args, trainer.processing_class]
            apart += [trainer.callback_handler, trainer.state, trainer.control]
            self.found = FoundState(Search(roots, saved, apart, args.output_dir))
        return Found(self.found, args, self._ranks)

    def loss_of(self, batch: Any) -> float | None:
        model = self._trainer.model
        with global_rng.separate_stream(0), self._model.backend.evaluating(0):
            loss = self._trainer.prediction_step(model, batch, prediction_loss_only=True)[0]
        return None if loss is None else float(loss)

    def carry_on(self, checkpoint: Path) -> None:
        carry_on(checkpoint, self._calls, self._fold, self.feed)
        self.step.begin_at(self._fold.state.global_step)
        self._callbacks.restore()
        self.hooks.set_control(type(self.hooks.control)())
        self._fold.apply(events.TrainBegan(**self.plan()))

    def go_back_to_best(self, checkpoint: Path, load_parts: Callable[[], None]) -> None:
        if not Checkpoint(checkpoint).is_of_transformers:
            load_parts()
            self.has_loaded_best = True
        self._calls.load_best()

    def __enter__(self) -> None:
        self._began_at = time.time()
        self._calls.begin_attempt()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            return
        if self._is_pruned:
            raise Interruption("pruning")
        run, trainer, step = self.run, self._trainer, self._fold.state.global_step
        run._leave_resume_point()
        run._stopwatch.report()
        self.feed.executor.stop()
        metrics = speed_metrics(
            "train", self._began_at, self.step.rows_trained, step - run._first_step
        )
        trainer.store_flos()
        loss = self.step.mean_loss()
        metrics |= {"total_flos": self._fold.state.total_flos, "train_loss": loss}
        self._calls.add_memory_metrics(metrics)
        self._output, self.is_ending = TrainOutput(step, loss, metrics), True
        trainer.log(metrics)
        run._end()
        self._calls.finish_push()


def _stateless_by_name(callbacks: list[Any], trainer: Any) -> dict[str, Any]:
    """Return those of the user, and of the trainer's library, that export nothing.

    Any other is a tracker or a display, whose attributes are of one process.
    """
    packages = {_package_of(each) for each in type(trainer).__mro__} - {"transformers", "orchestra"}
    named: dict[str, Any] = {}
    for each in callbacks:
        kind = type(each)
        is_own = _package_of(kind) in packages or not is_of_library(kind.__module__)
        if is_own and not callback_states.has_state(each):
            twins = sum(type(other).__name__ == kind.__name__ for other in named.values())
            named[f"{kind.__name__}#{twins + 1}" if twins else kind.__name__] = each
    return named


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _keep_buckets(trainer: Any, ranks: ProcessGroup) -> None:
    """Looking for unused parameters keeps DDP's sums in one order, as 3 ranks or more need."""
    args = trainer.args
    is_reentrant = (args.activation_checkpointing_kwargs or {}).get("use_reentrant")
    if ranks.size > 2 and args.ddp_find_unused_parameters is None and not is_reentrant:
        trainer.accelerator.ddp_handler.find_unused_parameters = True

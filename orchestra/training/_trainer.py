"""`Trainer`: the public face of the loop."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from orchestra import events
from orchestra.backends import Customization, trainer_backend_for
from orchestra.callbacks import (
    DEFAULT_CALLBACKS,
    CallbackHandler,
    CallbackOrClass,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    callback_named,
    callback_states,
)
from orchestra.core import (
    SAVE_BEST,
    TRAINER_STATE_NAME,
    RunArguments,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    batches_a_step,
    guarding_counters,
    tracker_names,
)
from orchestra.support import printable
from orchestra.training import _evaluation, _exporting, _inputs, _planning
from orchestra.training._attempt import Attempt, TrainOutput
from orchestra.training._batches import Batches, Batching, batches_of, ready_batches
from orchestra.training._evaluation import ComputeMetrics, PredictionOutput
from orchestra.training._job import Job
from orchestra.training._start import Resume
from orchestra.training._steps import StepMethods, overridden, refuse_unused_overrides
from orchestra.training._workbench import CallbackRestoration, Workbench


class Trainer(StepMethods):
    """Trains a `torch.nn.Module`, a `NumpyModel` or a `JaxModel`, and journals the run.

    A dataset is an `orchestra.dataset` pipeline, an iterable, or an indexable with a length.
    *eval_dataset* may be a dict of those by name. *backend* names a plugin for another model.
    """

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *,
        processing_class: Any = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: Iterable[CallbackOrClass] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        compute_loss_func: Callable[..., Any] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        backend: str | None = None,
        **unsupported: NoReturn,
    ) -> None:
        _inputs.refuse_keywords(unsupported)
        refuse_unused_overrides(self)
        args = TrainingArguments() if args is None else args
        _inputs.check(args, callbacks, optimizers)
        _inputs.check_functions(
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            compute_loss_func=compute_loss_func,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.compute_loss_func = compute_loss_func
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self._backend_name = backend
        self.data_collator = data_collator
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.compute_metrics = compute_metrics
        self._given_optimizers = optimizers
        self._restoration: CallbackRestoration | None = None
        self._callback_arguments = callback_states.GivenArguments()
        self._is_training = False
        maths = trainer_backend_for(model, backend, args)
        trackers = [
            callback_named(name, "report_to") for name in tracker_names(args) if args.should_log
        ]
        display = PrinterCallback if args.disable_tqdm else ProgressCallback
        listed = [*DEFAULT_CALLBACKS, *trackers, *(callbacks or ()), display]
        self.callback_handler = CallbackHandler(listed, model, processing_class, *optimizers)
        self.callback_handler._guard.trackers += trackers
        self._bench = Workbench(maths, args, self.callback_handler)
        self._check_setup()
        if args.full_determinism and "torch" in sys.modules:
            from orchestra.backends.pytorch import make_deterministic

            make_deterministic()
        with guarding_counters(self._bench.fold):
            self.bus.publish(events.TrainerInitialized())

    @property
    def args(self) -> TrainingArguments:
        return self._bench.args

    @args.setter
    def args(self, args: TrainingArguments) -> None:
        self._bench.hooks.args = args

    @property
    def state(self) -> TrainerState:
        return self._bench.fold.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self._refuse_while_training("replace the state")
        self._bench.fold.state = state

    @property
    def control(self) -> TrainerControl:
        return self._bench.hooks.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self._bench.hooks.control = control

    @property
    def model(self) -> Any:
        return self.callback_handler.model

    @model.setter
    def model(self, model: Any) -> None:
        self._refuse_while_training("replace the model")
        self._bench.backend = trainer_backend_for(model, self._backend_name, self.args)
        self.callback_handler.model = model

    @property
    def bus(self) -> events.EventBus:
        """Every event of this trainer is published here."""
        return self._bench.bus

    @property
    def processing_class(self) -> Any:
        return self.callback_handler.processing_class

    @processing_class.setter
    def processing_class(self, processor: Any) -> None:
        self.callback_handler.processing_class = processor

    @property
    def optimizer(self) -> Any:
        """The one that was given, or the default one once `train` has made it."""
        return self.callback_handler.optimizer

    @property
    def lr_scheduler(self) -> Any:
        """The one that was given, or the default one once `train` has made it."""
        return self.callback_handler.lr_scheduler

    def add_callback(self, callback: CallbackOrClass) -> None:
        """Append a callback, or a new instance of a callback class or of a named plugin."""
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: CallbackOrClass) -> TrainerCallback | None:
        """Remove and return the first instance of a class, or the first equal to an instance."""
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: CallbackOrClass) -> None:
        """As `pop_callback`, but an instance that is not in the list is a ValueError."""
        self.callback_handler.remove_callback(callback)

    def get_train_dataloader(self) -> Batches:
        """Return the batches of the first epoch. A subclass may return any iterable of batches."""
        size = self.args.per_device_train_batch_size
        return self._batches("train_dataset", self.train_dataset, size, training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Batches:
        """Return the evaluation batches. A subclass may return any iterable of batches."""
        dataset = _inputs.evaluation_set(eval_dataset, self.eval_dataset)
        return self._batches("eval_dataset", dataset, self.args.per_device_eval_batch_size)

    def train(self, resume_from_checkpoint: Resume = None) -> TrainOutput:
        """Start a new run, or resume one.

        *resume_from_checkpoint* is a checkpoint's folder; True for the newest intact one in
        `output_dir`; or `"auto"`, which is True but starts afresh if there is none.
        """
        self._refuse_while_training("call train()")
        self._check_setup()
        _inputs.warn_of_private_generator(self.data_collator)
        bench, handler = self._bench, self.callback_handler
        batches = ready_batches(self.get_train_dataloader(), self.args.seed, bench.backend)
        given = self._callback_arguments.before_training(handler.callbacks)
        plan = _planning.plan_run(self.args, batches)
        resuming = bool(resume_from_checkpoint)
        job = Job(
            bench,
            batches,
            self._given_optimizers,
            given,
            plan=plan,
            resuming=resuming,
            eval_data=self._evaluation_sets(),
        )
        bench.fold.reset(self.args.output_dir)
        bench.hooks.set_control(self.control)
        handler._guard.forgive()
        handler._find_hooks()
        self._is_training = True
        try:
            attempt = Attempt(job, evaluate=self.evaluate, load_callbacks=self._restore_callbacks)
            with job.running(self._run_arguments(job), lambda batches: batches[0], float):
                return attempt.run(resume_from_checkpoint)
        finally:
            self._is_training = False
            self._callback_arguments.after_training(handler.callbacks)

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Evaluate the model, log the metrics, and return them.

        Each of a dict of sets has its name in the prefix, and can also be asked for by that name.
        """
        _inputs.check_prefix(metric_key_prefix)
        self._configure()
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if _inputs.is_dict_of_sets(chosen):
            metrics = {}
            for name, dataset in chosen.items():
                which = name if eval_dataset is None else dataset
                metrics.update(
                    self.evaluate(which, metric_key_prefix=f"{metric_key_prefix}_{name}")
                )
            return metrics
        given = () if eval_dataset is None else (eval_dataset,)
        batches = self._finite(self.get_eval_dataloader(*given), "eval_dataset")
        return _evaluation.evaluate(self._bench, batches, self.compute_metrics, metric_key_prefix)

    def predict(self, test_dataset: Any, metric_key_prefix: str = "test") -> PredictionOutput:
        """Return the model's outputs for every row, with the labels and metrics if it has any."""
        _inputs.check_prefix(metric_key_prefix)
        self._configure()
        size = self.args.per_device_eval_batch_size
        batches = self._finite(self._batches("test_dataset", test_dataset, size), "test_dataset")
        return _evaluation.predict(self._bench, batches, self.compute_metrics, metric_key_prefix)

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add *logs* to the log history, and call `on_log`. An override sees every log.

        Overrides written for Transformers pass on *start_time*, which says nothing here.
        """
        bench = self._bench
        with self.bus._nested(), guarding_counters(bench.fold):
            bench.record_log(logs if bench.is_passing_log() and type(logs) is dict else dict(logs))

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model and its `processing_class`, by default into `args.output_dir`.

        A Transformers or PEFT model opens with `from_pretrained`. Any other is `model.safetensors`.
        """
        self._configure()
        _exporting.save_model(self._bench, Path(output_dir or self.args.output_dir))

    def save_state(self) -> None:
        """Write `trainer_state.json` into `args.output_dir`."""
        if self._bench.process_group.leads:
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            self.state.save_to_json(Path(self.args.output_dir, TRAINER_STATE_NAME))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `<split>_results.json`, and if *combined*, add them to `all_results.json`."""
        if self._bench.process_group.leads:
            _exporting.save_metrics(Path(self.args.output_dir), split, metrics, combined=combined)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print the metrics, one to a line."""
        lines = [f"{split} metrics:", *(f"  {name} = {metrics[name]}" for name in sorted(metrics))]
        if self._bench.process_group.leads:
            print(*map(printable, lines), sep="\n")

    def is_world_process_zero(self) -> bool:
        return self.state.is_world_process_zero

    def is_local_process_zero(self) -> bool:
        return self.state.is_local_process_zero

    def _configure(self) -> None:
        """Hand the backend what may have been assigned since the last call."""
        if self._is_training:
            return
        bench = self._bench
        _inputs.refuse_assigned_arguments(self.args)
        custom = Customization(
            compute_loss_func=self.compute_loss_func,
            compute_loss=overridden(self, "compute_loss", Trainer),
            training_step=overridden(self, "training_step", Trainer),
            preprocess_logits_for_metrics=self.preprocess_logits_for_metrics,
        )
        bench.backend.configure(self.args, custom)
        bench.log_override = overridden(self, "log", Trainer)
        bench.can_leave_evaluations = not overridden(self, "evaluate", Trainer)
        bench.collator_tokenizer = getattr(self.data_collator, "tokenizer", None)

    def _load_callback_state(self) -> None:
        """Give the callbacks and the control their state from `state.stateful_callbacks`."""
        mode = self.args.restore_callback_states_from_checkpoint
        if mode is False:
            return
        callbacks, states = self.callback_handler.callbacks, self.state.stateful_callbacks
        restoration = self._restoration or CallbackRestoration({}, {})
        if mode is None:
            self._bench.restore_in_place(restoration)
        else:
            callback_states.restore_by_replacing(
                callbacks, callback_states.Exported(states, restoration.arrays)
            )
            self._bench.hooks.set_control(callback_states.saved_control(states) or self.control)
        if self._restoration is None:  # a resume warns later, once its begin hooks have run
            callback_states.warn_of_unmatched(callbacks, states)

    def _restore_callbacks(self, restoration: CallbackRestoration) -> None:
        self._restoration = restoration
        try:
            self._load_callback_state()
        finally:
            self._restoration = None

    def _run_arguments(self, job: Job) -> RunArguments:
        batch_count, accumulation = (
            job.feed.batches_per_epoch,
            batches_a_step(self.args),
        )
        return RunArguments(
            batch_num=batch_count and -(-batch_count // accumulation),
            train_dataset=self.train_dataset,
            network=self.model,
            loss_fn=None,
            optimizer=self.optimizer,
            dataset_sink_mode=False,
        )

    def _batches(self, name: str, dataset: Any, size: int, *, training: bool = False) -> Batches:
        if dataset is None:
            raise ValueError(f"There is no {name}. Give one to the Trainer, or to this call.")
        batching = Batching(
            size=size,
            drop_last=training and self.args.dataloader_drop_last,
            shuffle=training,
            collator=self.data_collator,
            tokenizer=self.processing_class,
            workers=self.args.dataloader_num_workers,
        )
        return batches_of(name, dataset, batching, self.args.seed, self._bench.backend)

    def _evaluation_sets(self) -> list[Any]:
        given = self.eval_dataset
        return list(given.values()) if _inputs.is_dict_of_sets(given) else [given]

    def _finite(self, loader: Any, name: str) -> Batches:
        batches = ready_batches(loader, self.args.seed, self._bench.backend)
        return _planning.check_finite(name, batches)

    def _check_setup(self) -> None:
        self._configure()
        args = self.args
        if args.save_strategy == SAVE_BEST and args.metric_for_best_model is None:
            raise ValueError(
                "save_strategy='best' has nothing to judge by. Set metric_for_best_model."
            )
        if args.eval_strategy != "no" or args.eval_on_start:
            if self.eval_dataset is None:
                raise ValueError(
                    "The arguments ask for evaluations, but there is no eval_dataset. Give one, "
                    "or set eval_strategy='no' and leave eval_on_start off."
                )
            for dataset in self._evaluation_sets():
                _inputs.refuse_iterator(dataset)
                self._finite(Trainer.get_eval_dataloader(self, dataset), "eval_dataset")
        if self.train_dataset is not None:
            _planning.check_length_is_known(args, Trainer.get_train_dataloader(self))

    def _refuse_while_training(self, action: str) -> None:
        if self._is_training:
            raise RuntimeError(f"Cannot {action} while this Trainer trains. Wait until it ends.")

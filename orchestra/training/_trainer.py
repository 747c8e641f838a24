"""`Trainer`: the public face of the loop."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from orchestra import events
from orchestra.backends import Customization, apply_determinism, trainer_backend_for
from orchestra.callbacks import (
    CallbackOrClass,
    HookAdapter,
    TrainerCallback,
    standard_handler,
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
)
from orchestra.distributed import ProcessGroup
from orchestra.lifecycle import CallbackStates, ResumeRequest, Revisit, Visit, through_fork_point
from orchestra.remote import exporting
from orchestra.state import FoundState, mark_as_cache
from orchestra.support import printable
from orchestra.training import _exporting, _inputs, _planning
from orchestra.training._backend_loop import BackendLoop, TrainOutput
from orchestra.training._batches import Batches, Batching, batches_of, ready_batches
from orchestra.training._evaluated_weights import EvaluatedWeights
from orchestra.training._evaluation import ComputeMetrics, Evaluator, PredictionOutput
from orchestra.training._model import TrainedModel
from orchestra.training._overrides import StepMethods, overridden, refuse_unused_overrides


class Trainer(StepMethods):
    """Trains a model, with checkpoints, a journal and an exact resume.

    Args:
        model: A `torch.nn.Module`, a `NumpyModel` or a `JaxModel`. A module is called as
            `model(**batch)`, and returns a dict with `"loss"` or a tuple that starts with it.
        args: The settings of the run. By default `TrainingArguments()`.
        data_collator: Makes a batch of a list of rows. By default dicts are stacked by key.
        train_dataset: An indexable with a length, an iterable, a `DataLoader` or an
            `orchestra.dataset` pipeline.
        eval_dataset: Data of the same kinds, or a dict of such sets by name.
        processing_class: A tokenizer or processor. It pads batches and is saved with the model.
        compute_metrics: Gets an `EvalPrediction` once for each evaluation, and returns a dict.
        callbacks: `TrainerCallback`s, their classes, or the names of plugins.
        optimizers: `(optimizer, scheduler)`. Either may be None, and is then made from *args*.
        compute_loss_func: `(outputs, labels, num_items_in_batch)`, which returns a batch's mean
            loss. The model then does not get the labels.
        preprocess_logits_for_metrics: `(logits, labels)`, which returns what to keep of each
            evaluation batch, such as the argmax.
        backend: The name of a plugin that trains another kind of model.
        parts: Further objects by name, which checkpoints hold and a resume restores.
        eval_weights: Weights to evaluate and export in place of the trained ones: a copy of the
            model, such as an `AveragedModel`; a dict by name; or a function that returns either.

    Raises:
        TypeError: The model is of no known kind, or a keyword is unknown.
        ValueError: The arguments do not fit the data, as when they ask for evaluations and there
            is no *eval_dataset*.

    Examples:
        >>> import torch, orchestra
        >>> orchestra.set_seed(0)
        >>> trainer = orchestra.Trainer(
        ...     torch.nn.Linear(1, 1),
        ...     orchestra.TrainingArguments("runs/line", max_steps=150, learning_rate=0.1),
        ...     train_dataset=[{"input": [x], "labels": [2 * x]} for x in (-1.0, 0.0, 1.0)],
        ...     compute_loss_func=lambda out, labels, **_: (out - labels).square().mean(),
        ... )
        >>> result = trainer.train(resume_from_checkpoint="auto")
        {...'train_loss': ...}
        >>> result.global_step, round(trainer.model.weight.item(), 1)
        (150, 2.0)
    """

    def __init__(
        self,
        model: Any = None,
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
        parts: Mapping[str, Any] | None = None,
        eval_weights: Any = None,
        **unsupported: NoReturn,
    ) -> None:
        _inputs.refuse_keywords(unsupported)
        if model is None:
            raise TypeError("Trainer needs a model, as its first argument.")
        refuse_unused_overrides(self)
        args = TrainingArguments() if args is None else args
        _inputs.check(args, optimizers)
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
        self._further_parts = parts
        self._found_state: FoundState | None = None
        self._is_training = False
        self._model_backend = trainer_backend_for(model, backend, args)
        self._trainer_ranks = (
            self._model_backend._ranks.process_group
            if self._model_backend._ranks
            else ProcessGroup()
        )
        self.callback_handler = standard_handler(
            args, callbacks, model, processing_class, *optimizers
        )
        self._hook_adapter = HookAdapter(self.callback_handler, args, self._trainer_ranks)
        self._loop_evaluator = Evaluator(self._hook_adapter, self._trainer_ranks)
        self._eval_weights = eval_weights
        self._loop_evaluator.weights = self._evaluated_weights()
        self._callbacks_part = CallbackStates(self._hook_adapter)
        self._callbacks_part.protected = lambda: self._model_backend.weights().values()
        self._check_setup()
        apply_determinism(args)
        with guarding_counters(self._hook_adapter.fold):
            self.bus.publish(events.TrainerInitialized())

    @property
    def args(self) -> TrainingArguments:
        """The `TrainingArguments` of the run."""
        return self._hook_adapter.args

    @args.setter
    def args(self, args: TrainingArguments) -> None:
        self._hook_adapter.args = args

    @property
    def state(self) -> TrainerState:
        """Where the run stands: its step, its logs and its best model."""
        return self._hook_adapter.fold.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self._refuse_while_training("replace the state")
        self._hook_adapter.fold.state = state

    @property
    def control(self) -> TrainerControl:
        """The flags by which callbacks ask for a log, an evaluation, a save or a stop."""
        return self._hook_adapter.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self._hook_adapter.control = control

    @property
    def model(self) -> Any:
        """The model that is trained. It cannot be replaced during training."""
        return self.callback_handler.model

    @model.setter
    def model(self, model: Any) -> None:
        self._refuse_while_training("replace the model")
        self._model_backend = trainer_backend_for(model, self._backend_name, self.args)
        self.callback_handler.model, self._found_state = model, None
        self._loop_evaluator.weights = self._evaluated_weights()

    @property
    def bus(self) -> events.EventBus:
        """Every event of this trainer is published here."""
        return self._hook_adapter.bus

    @property
    def processing_class(self) -> Any:
        """The tokenizer or processor that is saved with the model, or None."""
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

    def train(self, resume_from_checkpoint: ResumeRequest = None) -> TrainOutput:
        """Start a new run, or resume one.

        Args:
            resume_from_checkpoint: `"auto"` goes on from the newest intact checkpoint in
                `output_dir`, or starts afresh if there is none. True is the same, but needs a
                checkpoint. A folder names the checkpoint. None starts a new run, and moves any
                old one to `previous/`.

        Returns:
            The last step, the mean loss of the whole run, and the summary's metrics.

        Raises:
            ResumeError: The checkpoint does not fit the model or the data, or all are damaged.
            RunLockedError: Another process is training in `output_dir`.
            RunFolderError: `output_dir` cannot be written.
            SystemExit: A signal or `time_limit_seconds` ended the run, after a save.
        """
        self._refuse_while_training("call train()")
        return through_fork_point(self._train, resume_from_checkpoint, self.args)

    def revisit(self, step: int) -> Revisit:
        """Take a step of the run in `output_dir` again, and return what it had and gave.

        The run may be finished, dead or live. This loads the checkpoint before the step, or
        without one starts from the model as it is, and redoes the steps in between. It writes
        nothing and calls no tracker. The model is left as it was just before *step*.

        Raises:
            DivergenceError: If a step differs from the journal's.

        Examples:
            >>> import orchestra
            >>> trainer = orchestra.Trainer(
            ...     orchestra.NumpyModel({}, lambda params, batch, rng: (batch["x"].mean(), {})),
            ...     orchestra.TrainingArguments("runs/spike", num_train_epochs=1),
            ...     train_dataset=[{"x": 1.0}, {"x": 1.0}, {"x": 99.0}],
            ... )
            >>> result = trainer.train()
            {...'train_loss': ...}
            >>> spike = trainer.revisit(1)
            >>> loss, row = max(zip(spike.row_losses(), spike.rows))
            >>> loss, int(row)
            (99.0, 2)
        """
        self._refuse_while_training("call revisit()")
        return Visit(self.args.output_dir, step).through(self._train, self.args)

    def _train(self, resume_from_checkpoint: Any, is_as_parent: bool = False) -> TrainOutput:
        self._check_setup()
        hooks, handler = self._hook_adapter, self.callback_handler
        batches = ready_batches(self.get_train_dataloader(), self.args.seed, self._model_backend)
        plan = _planning.plan_run(self.args, batches)
        model = TrainedModel(
            self._model_backend,
            hooks,
            self._given_optimizers,
            plan["max_steps"],
            resuming=bool(resume_from_checkpoint),
            processor=self._processor_to_save,
            eval_weights=self._eval_weights,
        )
        self._callbacks_part.restore_by = self._load_callback_state
        loop = BackendLoop(
            self._loop_evaluator,
            self._callbacks_part,
            batches,
            model,
            plan=plan,
            resume=resume_from_checkpoint,
            eval_data=self._evaluation_sets(),
            parts=_inputs.with_eval_weights(self._further_parts, model.evaluated),
            roots={
                "compute_loss_func": self.compute_loss_func,
                "data_collator": self.data_collator,
                "trainer": self,
                "eval_weights": self._eval_weights if model.evaluated.source_is_function else None,
            },
            # Objects that have trained here have moved on from how the user's code builds them.
            found=self._found_state if resume_from_checkpoint else None,
        )
        loop.is_as_parent = is_as_parent
        hooks.fold.reset(self.args.output_dir)
        hooks.set_control(self.control)
        handler._guard.forgive()
        handler._find_hooks()
        self._is_training = True
        try:
            return loop.train(
                self.evaluate, self._run_arguments(batches), lambda each: each[0], float
            )
        finally:
            self._is_training, self._found_state = False, loop.found
            if loop.found:
                loop.found.search.pause()

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Evaluate the model, and log the metrics.

        Args:
            eval_dataset: The data, by default the Trainer's. If the Trainer has a dict of sets,
                this may be the name of one.
            metric_key_prefix: What goes before each metric's name. A set's name follows it.

        Returns:
            The metrics by name: `eval_loss`, those of `compute_metrics`, and the timings.

        Raises:
            ValueError: There is no data to evaluate on, or it never ends.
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
        return self._loop_evaluator.evaluate(batches, self.compute_metrics, metric_key_prefix)

    def predict(self, test_dataset: Any, metric_key_prefix: str = "test") -> PredictionOutput:
        """Run the model on every row of a dataset. Nothing is logged.

        Args:
            test_dataset: The data. It need not have labels.
            metric_key_prefix: What goes before each metric's name.

        Returns:
            The outputs and any labels as NumPy arrays, in the order of the rows, and the metrics.
        """
        _inputs.check_prefix(metric_key_prefix)
        self._configure()
        size = self.args.per_device_eval_batch_size
        batches = self._finite(self._batches("test_dataset", test_dataset, size), "test_dataset")
        return self._loop_evaluator.predict(batches, self.compute_metrics, metric_key_prefix)

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add *logs* to the log history, and call `on_log`. An override sees every log.

        Overrides written for Transformers pass on *start_time*, which says nothing here.
        """
        hooks = self._hook_adapter
        is_the_loops_own = hooks.log_source != "user" and type(logs) is dict
        with self.bus._nested(), guarding_counters(hooks.fold):
            hooks.record_log(logs if is_the_loops_own else dict(logs))  # type: ignore[arg-type]

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model and its `processing_class`, by default into `args.output_dir`.

        A Transformers or PEFT model opens with `from_pretrained`. Any other is `model.safetensors`.
        For a URL in a bucket, this returns once the files are there.
        """
        self._configure()
        with self.using_eval_weights():
            _exporting.save_model(
                self._model_backend,
                self._trainer_ranks,
                self._processor_to_save(),
                output_dir or self.args.output_dir,
            )

    @contextmanager
    def using_eval_weights(self) -> Iterator[None]:
        """Give the model the weights that are evaluated, and the trained ones back afterwards.

        Those differ under `eval_weights` or a schedule-free optimiser. `evaluate`, `predict` and
        `save_model` do this themselves; use it around your own sampling or export.
        """
        weights = self._loop_evaluator.weights
        with weights.in_place() if weights else nullcontext():
            yield

    def save_state(self) -> None:
        """Write `trainer_state.json` into `args.output_dir`."""
        if self._trainer_ranks.leads:
            with exporting(self.args.output_dir) as folder:
                folder.mkdir(parents=True, exist_ok=True)
                self.state.save_to_json(folder / TRAINER_STATE_NAME)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `<split>_results.json`, and if *combined*, add them to `all_results.json`."""
        if self._trainer_ranks.leads:
            with exporting(self.args.output_dir) as folder:
                _exporting.save_metrics(folder, split, metrics, combined=combined)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print the metrics, one to a line."""
        lines = [f"{split} metrics:", *(f"  {name} = {metrics[name]}" for name in sorted(metrics))]
        if self._trainer_ranks.leads:
            print(*map(printable, lines), sep="\n")

    def is_world_process_zero(self) -> bool:
        """Tell whether this is rank 0 of all ranks."""
        return self.state.is_world_process_zero

    def is_local_process_zero(self) -> bool:
        """Tell whether this is the first rank on its machine."""
        return self.state.is_local_process_zero

    def _configure(self) -> None:
        """Hand the backend what may have been assigned since the last call."""
        if self._is_training:
            return
        _inputs.refuse_assigned_arguments(self.args)
        custom = Customization(
            compute_loss_func=self.compute_loss_func,
            compute_loss=overridden(self, "compute_loss", Trainer),
            training_step=overridden(self, "training_step", Trainer),
            preprocess_logits_for_metrics=self.preprocess_logits_for_metrics,
        )
        self._model_backend.configure(self.args, custom)
        self._hook_adapter.log_override = overridden(self, "log", Trainer)
        self._loop_evaluator.is_overridden = bool(overridden(self, "evaluate", Trainer))

    def _evaluated_weights(self) -> EvaluatedWeights:
        optimizer = self._given_optimizers[0]
        return EvaluatedWeights(self._model_backend, self.model, self._eval_weights, optimizer)

    def _processor_to_save(self) -> Any:
        given = self.processing_class
        return getattr(self.data_collator, "tokenizer", None) if given is None else given

    def _load_callback_state(self) -> None:
        """Give the callbacks and the control their state from `state.stateful_callbacks`."""
        self._callbacks_part.restore()

    def _run_arguments(self, batches: Batches) -> RunArguments:
        batch_count, accumulation = batches._planned_count(), batches_a_step(self.args)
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
        return batches_of(name, dataset, batching, self.args.seed, self._model_backend)

    def _evaluation_sets(self) -> list[Any]:
        given = self.eval_dataset
        return list(given.values()) if _inputs.is_dict_of_sets(given) else [given]

    def _finite(self, loader: Any, name: str) -> Batches:
        batches = ready_batches(loader, self.args.seed, self._model_backend)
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


# The search for changed state is after a subclass's attributes.
mark_as_cache(
    Trainer,
    *("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics", "data_collator"),
    *("train_dataset", "eval_dataset", "_given_optimizers", "_further_parts", "_is_training"),
    *("_model_backend", "_eval_weights"),
)

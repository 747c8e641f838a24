"""`Model`: Paddle's `fit` and MindSpore's `train`, on the Trainer's loop."""

import copy
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from orchestra.backends import backend_for
from orchestra.callbacks import TrainerCallback
from orchestra.core import RunCallback, TrainingArguments
from orchestra.dataset import Dataset
from orchestra.hapi import _data, _files, _inference, _session
from orchestra.hapi._callback import CallbackList
from orchestra.hapi._configuring import config_callbacks
from orchestra.hapi._fit_adapter import FitAdapter
from orchestra.hapi._networks import Network, network_for
from orchestra.hapi._scoring import Scorer, checked_metrics
from orchestra.hapi._session import CountingArguments, Folder
from orchestra.lifecycle import ResumeRequest
from orchestra.support import checks
from orchestra.training import BackendLoop, Batches, Batching, EvaluatedWeights, check_finite

_TRAIN_LOG_STEPS = 100


class Model:
    """Trains, evaluates and runs a network, in the style of Paddle and MindSpore.

    Data is an indexable of tuples, a pipeline, or an iterable of ready batches. A batch's first
    fields are the inputs, one for each parameter of `forward` without a default. The others are
    the labels.

    Args:
        network: A `torch.nn.Module`, or any other model that a Trainer takes.

    Examples:
        >>> import torch, orchestra
        >>> from orchestra import hapi
        >>> orchestra.set_seed(0)
        >>> rows = [(torch.tensor([x]), int(x > 0)) for x in (-2.0, -1.0, 1.0, 2.0)]
        >>> model = hapi.Model(torch.nn.Linear(1, 2))
        >>> optimizer = torch.optim.SGD(model.network.parameters(), lr=1.0)
        >>> model.prepare(optimizer, torch.nn.CrossEntropyLoss(), hapi.Accuracy())
        >>> model.fit(rows, batch_size=4, epochs=5, verbose=0)
        >>> model.evaluate(rows, verbose=0)["acc"]
        1.0
    """

    def __init__(self, network: Any) -> None:
        backend_for(network)
        self.network = network
        self.stop_training = False
        """A callback sets this to end `fit` after the epoch and its evaluation."""
        self._optimizer = self._loss = None
        self._metrics: list[Any] = []
        self._fitting: BackendLoop | None = None

    def prepare(self, optimizer: Any = None, loss: Any = None, metrics: Any = None) -> None:
        """Set the optimiser, the function `loss(*outputs, *labels)`, and one metric or a list."""
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise TypeError(f"loss must be a function or a loss object, but got {loss!r:.80}.")
        if loss is not None and network_for(self.network, None, optimizes=False).has_loss:
            raise TypeError(f"A {type(self.network).__name__} has its own loss. Leave loss out.")
        if optimizer is not None:
            optimizer = backend_for(self.network).adopt(optimizer)
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(f"optimizer must be an optimiser, but got {optimizer!r:.80}.")
        self._metrics = checked_metrics(metrics)
        self._optimizer, self._loss = optimizer, loss

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        batch_size: int = 1,
        epochs: int = 1,
        eval_freq: int = 1,
        log_freq: int = 10,
        save_dir: Folder = None,
        save_freq: int = 1,
        verbose: int = 2,
        drop_last: bool = False,
        shuffle: bool = True,
        num_workers: int = 0,
        callbacks: Any = None,
        *,
        output_dir: Folder = None,
        resume_from_checkpoint: ResumeRequest = None,
        seed: int = 42,
        save_steps: int | None = None,
        save_async: bool = False,
        save_every_seconds: float | Literal["auto"] | None = None,
        time_limit_seconds: float | None = None,
        on_divergence: str = "warn",
    ) -> None:
        """Train the network.

        Args:
            train_data: The data to train on.
            eval_data: The data to evaluate on, if any.
            batch_size: The rows in a batch, unless the data is batched already.
            epochs: How many times to go through *train_data*.
            eval_freq: Evaluate after the epochs 0, *eval_freq*, and so on.
            log_freq: Print progress after this many batches.
            save_dir: Where `ModelCheckpoint` writes files for `load`. They are not for a resume.
            save_freq: It writes them after the epochs 0, *save_freq*, and so on.
            verbose: 0 prints nothing, 1 a progress bar, and 2 a line for each log.
            drop_last: Drop an epoch's last batch if it is short.
            shuffle: Shuffle an indexable in each epoch.
            num_workers: Load the data in this many processes.
            callbacks: `hapi.Callback`s, `RunCallback`s or `TrainerCallback`s.
            output_dir: The run folder. Without one there is no journal and no resume.
            resume_from_checkpoint: As for `Trainer.train`.
            seed: Seeds the global generators and the order of the rows, at each call.
            save_steps: The steps between checkpoints. By default one follows each epoch.
            save_async: As in `TrainingArguments`.
            save_every_seconds: As in `TrainingArguments`.
            time_limit_seconds: As in `TrainingArguments`.
            on_divergence: As in `TrainingArguments`.

        Raises:
            ValueError: `prepare` was not given an optimiser and a loss.
        """
        network = network_for(self.network, self._loss, optimizes=True)
        if self._optimizer is None or not network.has_loss:
            raise ValueError("fit() needs an optimiser and a loss. Give them to prepare() first.")
        args = _session.arguments_for(
            output_dir,
            resume_from_checkpoint,
            save_steps,
            save_async=save_async,
            save_every_seconds=save_every_seconds,
            time_limit_seconds=time_limit_seconds,
            on_divergence=on_divergence,
            seed=seed,
            num_train_epochs=checks.whole("epochs", epochs, 1),
            per_device_train_batch_size=checks.whole("batch_size", batch_size, 1),
            dataloader_drop_last=checks.flag("drop_last", drop_last),
            logging_steps=checks.whole("log_freq", log_freq, 1),
        )
        batching = _batching(batch_size, num_workers, drop_last=drop_last, shuffle=shuffle)
        batches = _data.batches_from("train_data", train_data, batching, seed, network.backend)
        eval_freq = checks.whole("eval_freq", eval_freq, 1)
        evaluated = None
        if isinstance(eval_data, Iterator) and epochs > eval_freq:
            raise ValueError(
                "eval_data is an iterator, which can be read only once, but this fit evaluates "
                "more often. Give an iterable, or a function that returns a new iterator."
            )
        if eval_data is not None:
            evaluated = _finite("eval_data", eval_data, batch_size, num_workers, network, seed)
        scorer = Scorer(network, self._metrics)
        paddle_style, loop_style = _by_style(callbacks)
        listed = config_callbacks(
            paddle_style,
            self,
            batch_size,
            epochs,
            batches._planned_count(),
            log_freq,
            verbose,
            save_freq,
            save_dir,
            scorer.names,
        )
        adapter = FitAdapter(self, listed, network, scorer, eval_freq if evaluated else None)
        evaluator = _session.evaluator_for(self.network, args, [adapter, *loop_style])
        companions = [*listed, *self._metrics]

        def evaluate() -> dict[str, Any]:
            if evaluated:
                _inference.evaluate(evaluator, network, scorer, evaluated, listed)
            return {}

        self.stop_training = False
        adapter.loop = self._fitting = _session.loop_for(
            evaluator,
            companions,
            self._loss,
            batches,
            self._optimizer,
            resume_from_checkpoint,
            "train_data",
            eval_data,
        )
        try:
            _session.train(adapter.loop, network, self._run_arguments(batches, False), evaluate)
        finally:
            self._fitting = None

    def train(
        self,
        epoch: int,
        train_dataset: Dataset,
        callbacks: Any = None,
        dataset_sink_mode: bool = False,
        *,
        output_dir: Folder = None,
        resume_from_checkpoint: ResumeRequest = None,
        seed: int = 42,
        save_steps: int | None = None,
        save_async: bool = False,
        save_every_seconds: float | Literal["auto"] | None = None,
        time_limit_seconds: float | None = None,
        on_divergence: str = "warn",
    ) -> None:
        """Run *epoch* epochs of a pipeline, one step for each of its rows, with `RunCallback`s.

        Without a loss the network gets every column, and its output is the loss if there is an
        optimiser. The keywords are those of `fit`.
        """
        if not isinstance(train_dataset, Dataset):
            raise TypeError(
                "train_dataset must be an orchestra.dataset pipeline, but it is a "
                f"{type(train_dataset).__name__}. Wrap it in ds.GeneratorDataset, or use fit()."
            )
        others, loop_style = _by_style(callbacks)
        if others:
            raise TypeError(
                f"train() takes RunCallbacks, but got {others[0]!r:.80}. "
                "Give an instance of a subclass of hapi.RunCallback, or use fit()."
            )
        args = _session.arguments_for(
            output_dir,
            resume_from_checkpoint,
            save_steps,
            save_async=save_async,
            save_every_seconds=save_every_seconds,
            time_limit_seconds=time_limit_seconds,
            on_divergence=on_divergence,
            seed=seed,
            num_train_epochs=checks.whole("epoch", epoch, 1),
            logging_steps=_TRAIN_LOG_STEPS,
        )
        sink = checks.flag("dataset_sink_mode", dataset_sink_mode)
        optimizes = self._optimizer is not None
        network = network_for(self.network, self._loss, optimizes=optimizes, takes_all=True)
        batches = _data.steps_from(train_dataset, seed, network.backend, sink=sink)
        evaluator = _session.evaluator_for(self.network, args, loop_style)
        loop = _session.loop_for(
            evaluator,
            [],
            self._loss,
            batches,
            self._optimizer,
            resume_from_checkpoint,
            "train_dataset",
        )
        _session.train(loop, network, self._run_arguments(batches, sink))

    def evaluate(
        self,
        eval_data: Any,
        batch_size: int = 1,
        log_freq: int = 10,
        verbose: int = 2,
        num_workers: int = 0,
        callbacks: Any = None,
    ) -> dict[str, Any]:
        """Return each metric over all the data, and as `"loss"` the last batch's list of losses."""
        network = network_for(self.network, self._loss, optimizes=False)
        scorer = Scorer(network, self._free_metrics())
        batches = _finite("eval_data", eval_data, batch_size, num_workers, network)
        listed = config_callbacks(
            callbacks, self, batch_size, log_freq=log_freq, verbose=verbose, metrics=scorer.names
        )
        evaluator = _session.evaluator_for(self.network, TrainingArguments())
        logs = _inference.evaluate(evaluator, network, scorer, batches, listed)
        return {name: logs[name] for name in scorer.names}

    def predict(
        self,
        test_data: Any,
        batch_size: int = 1,
        num_workers: int = 0,
        stack_outputs: bool = False,
        verbose: int = 1,
        callbacks: Any = None,
    ) -> list[Any]:
        """Return, for each output of the network, its batches' arrays; or one, if stacked."""
        stacks = checks.flag("stack_outputs", stack_outputs)
        network = network_for(self.network, self._loss, optimizes=False)
        batches = _finite("test_data", test_data, batch_size, num_workers, network)
        listed = config_callbacks(callbacks, self, batch_size, verbose=verbose, mode="test")
        evaluator = _session.evaluator_for(self.network, TrainingArguments())
        outputs = _inference.predict(evaluator, network, batches, listed)
        if not stacks:
            return outputs
        return [np.concatenate(list(map(np.atleast_1d, arrays))) for arrays in outputs]

    def save(self, path: _files.Prefix) -> None:
        """Write `<path>.safetensors`, and `<path>.optimizer` if there is an optimiser."""
        backend = backend_for(self.network)
        with EvaluatedWeights(backend, self.network, None, self._optimizer).in_place():
            _files.save(path, backend, self._optimizer)

    def load(
        self, path: _files.Prefix, skip_mismatch: bool = False, reset_optimizer: bool = False
    ) -> None:
        """Read what `save` wrote. With *reset_optimizer*, the optimiser's file is left unread."""
        optimizer = None if checks.flag("reset_optimizer", reset_optimizer) else self._optimizer
        skips = checks.flag("skip_mismatch", skip_mismatch)
        _files.load(path, backend_for(self.network), optimizer, skip_mismatch=skips)

    def _free_metrics(self) -> list[Any]:
        """Return the metrics, or copies of them while they are counting an epoch of `fit`."""
        if self._fitting and self._fitting.hooks.fold.progress.in_epoch:
            return copy.deepcopy(self._metrics, {id(each): each for each in (self, self.network)})
        return self._metrics

    def _run_arguments(self, batches: Batches, sink: bool) -> CountingArguments:
        return CountingArguments(
            batches._plan,
            train_dataset=batches.dataset,
            network=self.network,
            loss_fn=self._loss,
            optimizer=self._optimizer,
            dataset_sink_mode=sink,
        )


def _batching(size: int, workers: int, *, drop_last: bool, shuffle: bool) -> Batching:
    return Batching(
        size=checks.whole("batch_size", size, 1),
        drop_last=drop_last,
        shuffle=checks.flag("shuffle", shuffle),
        workers=checks.whole("num_workers", workers, 0),
    )


def _finite(
    name: str, data: Any, size: int, workers: int, network: Network, seed: int = 42
) -> Batches:
    batching = _batching(size, workers, drop_last=False, shuffle=False)
    return check_finite(name, _data.batches_from(name, data, batching, seed, network.backend))


def _by_style(callbacks: Any) -> tuple[list[Any], list[Any]]:
    """Return the callbacks of Paddle's style, and those that the loop calls itself."""
    is_several = isinstance(callbacks, list | tuple | CallbackList)
    given = list(callbacks) if is_several else [] if callbacks is None else [callbacks]
    own = [each for each in given if isinstance(each, RunCallback | TrainerCallback)]
    return [each for each in given if not any(each is other for other in own)], own

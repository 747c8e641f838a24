"""`NumpyModel` and its backend."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from orchestra.backends._idle import Idle
from orchestra.backends._numpy_optimizers import SGD, AdamW, NumpyOptimizer
from orchestra.backends._protocol import Array, Backend, BatchResult, is_decayed, optimizer_settings
from orchestra.codec import is_tensor
from orchestra.core import TrainingArguments
from orchestra.rng import rng_keys
from orchestra.support import checks

Params = dict[str, Array]


class NumpyModel:
    """A model made of a dict of arrays and two functions. It needs no torch.

    Args:
        params: The weights by name. Training updates these arrays in place.
        loss_and_grad: `(params, batch, rng)`, which returns the batch's mean loss and a dict of
            gradients. A parameter without a gradient is not updated.
        predict: `(params, batch)`, which returns the outputs that `compute_metrics` and
            `Trainer.predict` get.

    Examples:
        >>> import orchestra
        >>> def loss_and_grad(params, batch, rng):
        ...     error = params["w"] - batch["labels"]
        ...     return (error**2).mean(), {"w": 2 * error.mean()}
        >>> model = orchestra.NumpyModel({"w": 0.0}, loss_and_grad)
        >>> args = orchestra.TrainingArguments("runs/mean", max_steps=200, learning_rate=0.1)
        >>> result = orchestra.Trainer(model, args, train_dataset=[{"labels": 3.0}]).train()
        {...'train_loss': ...}
        >>> round(float(model.params["w"]), 1)
        3.0
    """

    def __init__(
        self,
        params: Params,
        loss_and_grad: Callable[[Params, Any, np.random.Generator], tuple[Any, Params]],
        predict: Callable[[Params, Any], Any] | None = None,
    ) -> None:
        if not isinstance(params, dict) or not all(isinstance(name, str) for name in params):
            raise TypeError(f"params must be a dict from names to arrays, but got {params!r:.80}.")
        if not callable(loss_and_grad) or not (predict is None or callable(predict)):
            raise TypeError("loss_and_grad, and predict if it is given, must be functions.")
        params.update({name: np.asarray(value) for name, value in params.items()})
        self.params = params
        self.loss_and_grad = loss_and_grad
        self.predict = predict


class NumpyBackend(Backend):
    single_precision = False
    _optimizer: NumpyOptimizer | Idle
    _rng: np.random.Generator

    def __init__(self, model: NumpyModel) -> None:
        self._model = model
        self._grads: Params = {}
        self._kept: Params = {}
        self._seed = 0

    def default_optimizer(self, args: TrainingArguments) -> NumpyOptimizer:
        if args.optim not in ("adamw_torch", "sgd"):
            raise ValueError(f"A NumpyModel has no optim={args.optim!r}. Use adamw_torch or sgd.")
        kind = SGD if args.optim == "sgd" else AdamW
        optimizer = kind(self._model.params, **optimizer_settings(args))
        [decayed] = optimizer.param_groups
        others = [name for name in decayed["params"] if not is_decayed(name)]
        decayed["params"] = list(filter(is_decayed, decayed["params"]))
        optimizer.param_groups.append({**decayed, "params": others, "weight_decay": 0.0})
        return optimizer

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        fits = isinstance(optimizer, NumpyOptimizer) and optimizer.params is self._model.params
        if not (fits or isinstance(optimizer, Idle)):
            raise TypeError(
                "A NumpyModel needs an optimiser over its own parameters: "
                "orchestra.SGD(model.params, ...) or orchestra.AdamW(model.params, ...)."
            )
        self._optimizer, self._seed = optimizer, seed
        self.clear_gradients()

    def prepare(self, batch: Any) -> Any:
        if type(batch) is dict and any(map(is_tensor, batch.values())):
            return {key: np.asarray(v) if is_tensor(v) else v for key, v in batch.items()}
        return batch

    def begin_step(self, step: int) -> None:
        self._kept = {}
        self._rng = rng_keys.generator(self._seed, "model", step)

    def accumulate(self, batch: Any, share: float) -> float:
        loss, grads = self._loss_and_grad(batch)
        for name, grad in grads.items():
            self._check_gradient(name, grad)
            scaled = share * np.asarray(grad)  # a new array: the model may reuse its own
            self._grads[name] = self._grads[name] + scaled if name in self._grads else scaled
        return loss

    def clip(self, max_norm: float) -> float:
        norm = self.gradient_norm()
        if (scale := max_norm / (norm + 1e-6)) < 1:
            self._grads = {name: grad * scale for name, grad in self._grads.items()}
        return norm

    def gradient_norm(self) -> float:
        # By name, so that the sum does not depend on the order in which a model builds its dict.
        grads = sorted((self._grads or self._kept).items())
        return math.sqrt(sum(float(np.square(g, dtype=np.float64).sum()) for _, g in grads))

    def _gradients_by_name(self) -> Params:
        return {name: grad.copy() for name, grad in self._grads.items()}

    def apply(self) -> None:
        self._optimizer.step(self._grads)

    def apply_keeps_gradients(self) -> bool:
        return True

    def clear_gradients(self, *, keep: bool = False) -> None:
        self._grads, self._kept = {}, self._grads if keep else {}

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        training_rng = getattr(self, "_rng", None)
        self._rng = rng_keys.generator(seed, "model")
        try:
            yield
        finally:
            if training_rng is not None:
                self._rng = training_rng

    def evaluate(self, batch: Any, *, loss: bool, outputs: bool) -> BatchResult:
        value = self._loss_and_grad(batch)[0] if loss else None
        if not outputs:
            return BatchResult(value)
        if self._model.predict is None:
            raise ValueError(
                "compute_metrics and Trainer.predict need the model's outputs. "
                "Give NumpyModel a predict(params, batch) function."
            )
        result = self._model.predict(self._model.params, batch)
        if isinstance(result, Mapping):
            result = tuple(result.values())
        arrays = tuple(map(np.array, result if isinstance(result, tuple) else (result,)))
        labels = self.labels_of(batch)
        if isinstance(labels, tuple):
            return BatchResult(value, arrays, tuple(map(np.array, labels)))
        return BatchResult(value, arrays, None if labels is None else np.array(labels))

    def weights(self) -> dict[str, Any]:
        return {name: np.asarray(value) for name, value in self._model.params.items()}

    def load_weights(self, weights: dict[str, Any]) -> None:
        params = self._model.params
        for name, saved in weights.items():
            if isinstance(params[name], np.ndarray) and params[name].dtype == saved.dtype:
                params[name][...] = saved
            else:
                params[name] = saved

    def _loss_and_grad(self, batch: Any) -> tuple[float, Params]:
        match self._model.loss_and_grad(self._model.params, batch, self._rng):
            case (loss, Mapping() as grads) if loss is not None and np.size(loss) == 1:
                return float(np.asarray(loss).item()), dict(grads)
            case result:
                raise ValueError(
                    "The model returned no loss: loss_and_grad must return a number and a dict "
                    f"of gradients, but it returned {result!r:.80}."
                )

    def _check_gradient(self, name: str, grad: Any) -> None:
        params = self._model.params
        if name not in params:
            raise ValueError(
                f"loss_and_grad returned a gradient for {name!r}, which is not a parameter."
                f"{checks.suggestion(str(name), params)}"
            )
        if np.shape(grad) != params[name].shape:
            raise ValueError(
                f"The gradient of {name!r} has shape {np.shape(grad)}, "
                f"but the parameter has shape {params[name].shape}."
            )

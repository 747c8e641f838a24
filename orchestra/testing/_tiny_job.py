"""The job that a callback is checked on, unless the user brings one."""

import importlib.util
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from orchestra.backends import NumpyModel, Params
from orchestra.core import TrainingArguments
from orchestra.dataset import NumpySlicesDataset
from orchestra.training import ComputeMetrics, EvalPrediction, Trainer

TRAIN_ROWS = 6
LEARNING_RATE = 0.5
_EVAL_ROWS = 8
_FEATURES, _CLASSES = 3, 2
_OF_TORCH_MODELS = {
    *("parameters", "named_parameters", "buffers", "named_buffers", "grad"),
    *("modules", "named_modules", "children", "named_children", "Module", "Tensor", "is_tensor"),
}

MakeModel = Callable[[np.random.Generator], Any]


def models_for(callback_class: type) -> list[MakeModel]:
    """Return the models to check it on. Each is for the case that the one before makes it raise.

    A torch callback may test what it is given, and pass on NumPy by doing nothing. So one whose
    code has torch's words gets no other model, unless it also reads a `NumpyModel`'s `params`.
    """
    if not importlib.util.find_spec("torch"):
        return [_numpy_model]
    words = {
        word
        for cls in callback_class.__mro__
        if not cls.__module__.startswith("orchestra.")
        for member in filter(inspect.isroutine, vars(cls).values())
        for word in _words_in(getattr(inspect.unwrap(member), "__code__", None))
    }
    if not words & _OF_TORCH_MODELS:
        return [_numpy_model, _torch_model]
    return [_torch_model, _numpy_model] if "params" in words else [_torch_model]


def _words_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            # A string may be a name for hasattr(). "params" is also a key of torch's groups.
            yield from _OF_TORCH_MODELS & {constant} or _words_in(constant)


def tiny_trainer(
    args: TrainingArguments,
    callback: Any,
    *,
    make_model: MakeModel,
    rows: int,
    compute_metrics: ComputeMetrics | None,
) -> Trainer:
    """Return a classifier on noisy labels, whose losses therefore both fall and rise."""
    rng = np.random.default_rng(args.seed)
    return Trainer(
        make_model(rng),
        args,
        train_dataset=_examples(rng, rows),
        eval_dataset=_examples(rng, _EVAL_ROWS),
        compute_metrics=compute_metrics or _accuracy,
        callbacks=[callback],
    )


def _numpy_model(rng: np.random.Generator) -> NumpyModel:
    params = {"weight": rng.normal(size=(_FEATURES, _CLASSES)), "bias": np.zeros(_CLASSES)}
    return NumpyModel(params, _loss_and_grad, _logits)


def _torch_model(_: np.random.Generator) -> Any:
    from orchestra.testing._tiny_torch_model import TinyClassifier

    return TinyClassifier(_FEATURES, _CLASSES)


def _examples(rng: np.random.Generator, count: int) -> NumpySlicesDataset:
    x = rng.normal(size=(count, _FEATURES))
    labels = (x.sum(axis=1) + rng.normal(size=count) > 0).astype(np.int64)
    return NumpySlicesDataset({"x": x, "labels": labels})


def _logits(params: Params, batch: Any) -> Any:
    return batch["x"] @ params["weight"] + params["bias"]


def _loss_and_grad(params: Params, batch: Any, rng: np.random.Generator) -> tuple[float, Params]:
    logits, wanted = _logits(params, batch), np.eye(_CLASSES)[batch["labels"]]
    log_shares = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = (np.exp(log_shares) - wanted) / len(logits)
    loss = -(log_shares * wanted).sum() / len(logits)
    return loss, {"weight": batch["x"].T @ errors, "bias": errors.sum(axis=0)}


def _accuracy(prediction: EvalPrediction) -> dict[str, Any]:
    return {"accuracy": np.mean(np.argmax(prediction.predictions, axis=1) == prediction.label_ids)}

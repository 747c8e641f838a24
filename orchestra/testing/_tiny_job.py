"""The job that a callback is checked on, unless the user brings one."""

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


def tiny_trainer(
    args: TrainingArguments, callback: Any, *, rows: int, compute_metrics: ComputeMetrics | None
) -> Trainer:
    """Return a linear classifier on noisy labels, whose losses therefore both fall and rise."""
    rng = np.random.default_rng(args.seed)
    params = {"weight": rng.normal(size=(_FEATURES, _CLASSES)), "bias": np.zeros(_CLASSES)}
    return Trainer(
        NumpyModel(params, _loss_and_grad, _logits),
        args,
        train_dataset=_examples(rng, rows),
        eval_dataset=_examples(rng, _EVAL_ROWS),
        compute_metrics=compute_metrics or _accuracy,
        callbacks=[callback],
    )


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

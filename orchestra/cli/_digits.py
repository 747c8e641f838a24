"""The demo's job: a NumPy MLP with dropout and augmentation, on scikit-learn's digits.

Run as a module, it is the child process that the demo kills.
"""

import hashlib
import sys
from typing import Any

import numpy as np

import orchestra.dataset as ds
from orchestra.backends import Array, NumpyModel, Params
from orchestra.callbacks import EarlyStoppingCallback, ProgressCallback, TrainerCallback
from orchestra.core import TrainerControl, TrainerState, TrainingArguments
from orchestra.training import EvalPrediction, Trainer

_SEED = 0
_HIDDEN = 256
_KEEP = 0.8
_HELD_OUT = 300
_SHIFTED = [np.roll(np.arange(8), shift) for shift in (-1, 1)]


class DigitsJob:
    def __init__(self, output_dir: str, callback: TrainerCallback) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images / 16).astype(np.float32)
        order = np.random.default_rng(_SEED).permutation(len(images))
        test, validation, train = (
            {"image": images[rows], "labels": digits.target[rows]}
            for rows in np.split(order, [_HELD_OUT, 2 * _HELD_OUT])
        )
        self._test = ds.NumpySlicesDataset(test, shuffle=False)
        self.trainer = Trainer(
            NumpyModel(_initial_params(), _loss_and_grad, _logits),
            TrainingArguments(
                output_dir,
                num_train_epochs=60,
                per_device_train_batch_size=32,
                per_device_eval_batch_size=100,
                learning_rate=5e-3,
                logging_strategy="epoch",
                eval_strategy="epoch",
                save_strategy="epoch",
                save_total_limit=2,
                load_best_model_at_end=True,
                metric_for_best_model="accuracy",
                seed=_SEED,
            ),
            train_dataset=ds.NumpySlicesDataset(train).map(_augment),
            eval_dataset=ds.NumpySlicesDataset(validation, shuffle=False),
            compute_metrics=_accuracy,
            callbacks=[EarlyStoppingCallback(early_stopping_patience=8)],
        )
        self.trainer.remove_callback(ProgressCallback)
        self.trainer.add_callback(callback)

    def test_accuracy(self) -> float:
        return float(self.trainer.predict(self._test).metrics["test_accuracy"])

    def weight_hash(self) -> str:
        params = sorted(self.trainer.model.params.items())
        return hashlib.sha256(b"".join(array.tobytes() for _, array in params)).hexdigest()[:16]


def _initial_params() -> Params:
    rng = np.random.default_rng(_SEED)
    params = {}
    for layer, (inputs, outputs) in {"hidden": (64, _HIDDEN), "output": (_HIDDEN, 10)}.items():
        weight = rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs))
        params[f"{layer}.weight"] = weight.astype(np.float32)
        params[f"{layer}.bias"] = np.zeros(outputs, np.float32)
    return params


def _augment(image: Array, *, rng: np.random.Generator) -> Array:
    """Shift a third of the images by a pixel, and add noise to all."""
    if rng.random() < 1 / 3:
        image = image.take(_SHIFTED[rng.integers(2)], axis=int(rng.integers(2)))
    return image + 0.05 * rng.standard_normal(image.shape, np.float32)


def _forward(params: Params, images: Array, mask: Array | float) -> tuple[Array, Array, Array]:
    pixels = images.reshape(len(images), -1)
    hidden = np.maximum(pixels @ params["hidden.weight"] + params["hidden.bias"], 0) * mask
    return pixels, hidden, hidden @ params["output.weight"] + params["output.bias"]


def _logits(params: Params, batch: dict[str, Array]) -> Array:
    return _forward(params, batch["image"], 1.0)[2]


def _loss_and_grad(
    params: Params, batch: dict[str, Array], rng: np.random.Generator
) -> tuple[float, Params]:
    labels = batch["labels"]
    rows = np.arange(len(labels))
    dropout = (rng.random((len(labels), _HIDDEN)) < _KEEP).astype(np.float32) / _KEEP
    pixels, hidden, logits = _forward(params, batch["image"], dropout)
    logits -= logits.max(axis=1, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    d_logits = np.exp(log_probabilities)
    d_logits[rows, labels] -= 1
    d_logits /= len(labels)
    d_hidden = (d_logits @ params["output.weight"].T) * dropout * (hidden > 0)
    return -log_probabilities[rows, labels].mean(), {
        "hidden.weight": pixels.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_logits,
        "output.bias": d_logits.sum(axis=0),
    }


def _accuracy(evaluated: EvalPrediction) -> dict[str, Any]:
    return {"accuracy": (evaluated.predictions.argmax(axis=1) == evaluated.label_ids).mean()}


class _AwaitKill(TrainerCallback):
    """Tells the parent when *step* is reached, and stays there so that the kill cannot miss."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step + 1 == self._step:
            print(state.epoch, flush=True)
            sys.stdin.read()
            sys.exit("The demo went away before it killed this process.")


if __name__ == "__main__":
    DigitsJob(sys.argv[1], _AwaitKill(int(sys.argv[2]))).trainer.train()

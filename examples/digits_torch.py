"""Trains on handwritten digits. Kill it whenever you like, and run it again."""

from sklearn.datasets import load_digits
from torch import nn

import orchestra
import orchestra.dataset as ds


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

    def forward(self, x, labels):
        logits = self.mlp(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def add_noise(x, *, rng):
    return x + 0.1 * rng.standard_normal(x.shape, dtype="float32")


orchestra.set_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
trainer = orchestra.Trainer(
    Net(),
    orchestra.TrainingArguments(
        "runs/digits",
        num_train_epochs=20,
        per_device_train_batch_size=32,
        learning_rate=5e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    ),
    train_dataset=ds.NumpySlicesDataset({"x": x[300:], "labels": y[300:]}).map(add_noise),
    eval_dataset=ds.NumpySlicesDataset({"x": x[:300], "labels": y[:300]}),
    compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
    callbacks=[orchestra.EarlyStoppingCallback(early_stopping_patience=5)],
)
trainer.train(resume_from_checkpoint="auto")

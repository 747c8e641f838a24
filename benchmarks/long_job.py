"""The job of `growth.py` and `journal.py`, whose model does next to nothing."""

import numpy as np

import orchestra
import orchestra.dataset as ds


def make_trainer(folder, loss_and_grad, *, max_steps, save_steps, logging_steps=500):
    """It reads a million shuffled rows in batches of 32, and evaluates every 10,000 steps."""
    rows = ds.NumpySlicesDataset({"x": np.random.default_rng(0).random(1_000_000)})
    args = orchestra.TrainingArguments(
        folder,
        max_steps=max_steps,
        per_device_train_batch_size=32,
        eval_strategy="steps",
        eval_steps=10_000,
        save_steps=save_steps,
        logging_steps=logging_steps,
        save_total_limit=2,
        disable_tqdm=True,
    )
    model = orchestra.NumpyModel({}, loss_and_grad)
    trainer = orchestra.Trainer(model, args, train_dataset=rows, eval_dataset=rows.take(32))
    trainer.remove_callback(orchestra.PrinterCallback)
    return trainer

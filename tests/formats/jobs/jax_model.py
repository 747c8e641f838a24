"""A JAX model with a key among its parameters, under an optax transformation."""

import jax
import numpy as np
import optax

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, table


def loss_fn(params, batch, key):
    noise = jax.random.uniform(key) + jax.random.uniform(params["key"])
    return ((batch["x"] @ params["layer"]["w"] - batch["labels"] + noise) ** 2).mean()


def train(*callbacks):
    params = {"layer": {"w": np.zeros(2, "float32")}, "key": jax.random.key(3)}
    model = orchestra.JaxModel(params, loss_fn)
    trainer = orchestra.Trainer(
        model,
        arguments(num_train_epochs=2, per_device_train_batch_size=2, save_steps=4),
        train_dataset=ds.NumpySlicesDataset(table(8)),
        optimizers=(optax.adam(0.1), None),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint="auto")
    return model.params["layer"]

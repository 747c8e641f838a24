"""What several jobs share."""

import numpy as np

import orchestra


def arguments(**changes):
    common = {"disable_tqdm": True, "use_cpu": True, "learning_rate": 0.05, "logging_steps": 3}
    return orchestra.TrainingArguments("run", **{**common, **changes})


def table(count):
    ids = np.arange(count)
    x = (np.stack([ids % 7, ids % 5], axis=1) / 4).astype("float32")
    return {"x": x, "labels": x[:, 0] - 2 * x[:, 1]}


def numpy_model():
    def loss_and_grad(params, batch, rng):
        error = batch["x"] @ params["w"] - batch["labels"]
        noise = rng.random(2) + np.random.random(2)
        return np.mean(error**2), {"w": 2 * batch["x"].T @ error / len(error) + noise / 10}

    return orchestra.NumpyModel({"w": np.zeros(2)}, loss_and_grad, lambda p, b: b["x"] @ p["w"])

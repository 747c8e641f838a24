"""A user's own loop. Its arguments name the parts to leave out, and set the LiveRun's."""

import ast
import sys

import numpy as np

import orchestra

LEFT_OUT = {word for word in sys.argv[1:] if "=" not in word}
SETTINGS = dict(word.split("=") for word in sys.argv[1:] if "=" in word)


def main():
    orchestra.set_seed(0)
    x = np.random.normal(size=(6, 4, 2))
    weights, ema, rng, counter = np.zeros(2), np.zeros(2), np.random.default_rng(0), {"steps": 0}
    parts = {"weights": weights, "ema": ema, "rng": rng, "counter": counter}
    parts = {name: part for name, part in parts.items() if name not in LEFT_OUT}
    settings = {"save_steps": 4, "logging_steps": 2, "disable_tqdm": True}
    settings |= {name: ast.literal_eval(value) for name, value in SETTINGS.items()}

    with orchestra.LiveRun("runs/real", parts, **settings) as run:
        for _ in run.epochs(4):
            for batch in run.batches(x[np.random.permutation(6)]):
                counter["steps"] += 1
                error = batch @ weights - batch.sum(1)
                weights -= (batch.T @ error + rng.normal(0, 0.01, 2)) / (10 + counter["steps"])
                ema += 0.1 * (weights - ema)
                run.log(loss=np.mean(error**2))
            run.log_evaluation(loss=np.abs(ema - 0.5).sum())


if __name__ == "__main__":
    main()

"""Plants wrong labels in the digits, trains, and finds them again from the journal alone.

A wrong label raises the loss of every step that it is in. Each epoch shuffles it among other rows,
so the rows that the worst steps have in common are the suspects. A wrong label that the model
finds plausible, such as 7 for a 2 that looks like one, makes no spike and is not found.
"""

import json
import shlex
import subprocess
import sys

import numpy as np
from sklearn.datasets import load_digits

import orchestra
import orchestra.dataset as ds

PLANTED = [100, 512, 1040, 1500]


def loss_and_grad(params, batch, rng):
    logits = batch["x"] @ params["w"] + params["b"]
    logits -= logits.max(axis=1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    wanted = np.eye(10)[batch["labels"]]
    error = (np.exp(log_p) - wanted) / len(wanted)
    return -(wanted * log_p).sum(axis=1).mean(), {"w": batch["x"].T @ error, "b": error.sum(axis=0)}


def train(folder):
    x, labels = load_digits(return_X_y=True)
    labels[PLANTED] = (labels[PLANTED] + 5) % 10
    orchestra.Trainer(
        orchestra.NumpyModel({"w": np.zeros((64, 10)), "b": np.zeros(10)}, loss_and_grad),
        orchestra.TrainingArguments(
            folder,
            num_train_epochs=15,
            per_device_train_batch_size=8,
            learning_rate=0.02,
            logging_strategy="no",
            save_total_limit=1,
            disable_tqdm=True,
        ),
        train_dataset=ds.NumpySlicesDataset({"x": x / 16, "labels": labels}),
    ).train(resume_from_checkpoint="auto")


def ask(*arguments):
    """Run a command as you would in a shell, and then again for its JSON."""
    arguments = [str(each) for each in arguments]
    print("\n$ orchestra", shlex.join(arguments), flush=True)
    command = [sys.executable, "-m", "orchestra", *arguments]
    subprocess.run(command, check=True)
    return json.loads(subprocess.check_output([*command, "--json"]))


def main(folder="runs/mislabelled"):
    train(folder)
    worst = ask("rows", folder, "--worst", 40)
    # By chance, an innocent row is in two or three of forty steps.
    suspects = [each["row"] for each in worst["shared"] if len(each["steps"]) >= 5]
    ask("rows", folder, "--row", suspects[0])
    print("\nplanted:", *PLANTED)
    print("found:  ", *sorted(suspects))


if __name__ == "__main__":
    main(*sys.argv[1:])

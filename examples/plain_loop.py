"""The dataset engine in place of DataLoader, in a torch loop of your own.

    python plain_loop.py [CHECKPOINT]

Kill it whenever you like and run it again: it ends with the same weights.
"""

import os
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import orchestra
import orchestra.dataset as ds

EPOCHS = 10


def add_noise(x, *, rng):
    return x + 0.1 * rng.standard_normal(x.shape, dtype="float32")


def main(checkpoint):
    torch.set_num_threads(1)  # so small a model gains nothing from the cores that the workers use
    orchestra.set_seed(0)
    x, y = load_digits(return_X_y=True)
    digits = ds.NumpySlicesDataset(((x / 16).astype("float32"), y))
    batches = digits.map(add_noise, num_parallel_workers=2).batch(32).repeat(EPOCHS)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with batches.create_tuple_iterator() as iterator:
        parts = {"model": model, "optimizer": optimizer, "data": iterator}
        step = 0
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            torch.set_rng_state(saved["dropout"])
            step = saved["step"]

        for images, labels in iterator:
            logits = model(torch.from_numpy(images))
            loss = nn.functional.cross_entropy(logits, torch.from_numpy(labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 50 == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                aside = checkpoint.with_suffix(".partial")
                torch.save({**state, "dropout": torch.get_rng_state(), "step": step}, aside)
                os.replace(aside, checkpoint)  # so that a kill never leaves half a file
                print(f"step {step}: loss {loss.item():.6f}")

    print("sum of the weights:", sum(weights.sum().item() for weights in model.parameters()))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "plain_loop.pt"))

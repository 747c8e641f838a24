"""A torch loop of your own, with an exact resume, checkpoints and a journal.

    python plain_loop.py [RUN_FOLDER]

Kill it whenever you like and run it again: it ends with the same weights and history.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import orchestra


class NoisyDigits(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * torch.randn(64), self.labels[index]


orchestra.set_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
loader = DataLoader(NoisyDigits(x[300:], y[300:]), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)


@torch.no_grad()
def accuracy():
    model.eval()
    return (model(x[:300]).argmax(1) == y[:300]).float().mean().item()


# The parts are all that changes. Entering the block loads them from the last save, if there is one.
folder = sys.argv[1] if len(sys.argv) > 1 else "runs/plain_loop"
with orchestra.LiveRun(folder, {"model": model, "optimizer": optimizer}, save_steps=100) as run:
    for _ in run.epochs(10):
        model.train()
        for images, labels in run.batches(loader):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        run.log_evaluation(accuracy=accuracy())

print(f"Accuracy on held-out digits: {accuracy():.1%}")

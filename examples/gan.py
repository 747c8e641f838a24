"""A GAN learns to draw a ring. Two optimisers, an EMA and a scheduler all resume exactly.

    python gan.py [RUN_FOLDER]

Kill it whenever you like and run it again: it ends with the same weights and history.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import orchestra

EPOCHS, NOISE = 16, 4


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


orchestra.set_seed(0)
ring = nn.functional.normalize(torch.randn(3200, 2)) + 0.03 * torch.randn(3200, 2)
loader = DataLoader(ring, batch_size=64, shuffle=True)
fixed_noise = torch.randn(1000, NOISE)

maker, judge = network(NOISE, 2), network(2, 1)
for_maker = torch.optim.Adam(maker.parameters(), lr=1e-3, betas=(0.5, 0.99))
for_judge = torch.optim.Adam(judge.parameters(), lr=4e-3, betas=(0.5, 0.99))
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(for_maker, EPOCHS)
ema = AveragedModel(maker, multi_avg_fn=get_ema_multi_avg_fn(0.95)).requires_grad_(False)

# All that changes goes in here. `orchestra drill -- python gan.py` names what is missing.
parts = {
    "maker": maker,
    "judge": judge,
    "optimizers": [for_maker, for_judge],
    "scheduler": scheduler,
    "ema": ema,
}
folder = sys.argv[1] if len(sys.argv) > 1 else "runs/gan"
with orchestra.LiveRun(folder, parts, save_steps=120, logging_steps=50) as run:
    for _ in run.epochs(EPOCHS):
        for real in run.batches(loader):
            fake = maker(torch.randn(len(real), NOISE))
            judge_loss = softplus(-judge(real)).mean() + softplus(judge(fake.detach())).mean()
            descend(for_judge, judge_loss)
            loss = softplus(-judge(fake)).mean()
            descend(for_maker, loss)
            ema.update_parameters(maker)
            run.log(loss=loss, judge_loss=judge_loss)
        scheduler.step()
        run.log_evaluation(off_the_ring=(ema(fixed_noise).norm(dim=1) - 1).abs().mean())

counts = torch.histogramdd(ema(fixed_noise), bins=[15, 30], range=[-1.5, 1.5] * 2).hist
for row in counts.clamp(max=8).int().tolist():
    print("".join(" ..::**##"[count] for count in row))

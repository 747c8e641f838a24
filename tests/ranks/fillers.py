"""Scenarios in which some rank is a batch short, or the model is compiled or in bfloat16."""

import contextlib
import random
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import orchestra
from orchestra.backends._torch.backend import TorchBackend
from tests.ranks.parts import Net, rows, token_rows, trainer, whole_weights
from tests.support.toys import Crash, CrashAt, on


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        dist.all_reduce(total := values.clone())
        return total / dist.get_world_size()

    @staticmethod
    def backward(context, gradient):
        return _MeanOverRanks.forward(context, gradient)


class Centring(nn.Module):
    """Like SyncBatchNorm, which needs a GPU, it has collectives in both passes; in any mode."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x, labels):
        hidden = self.first(x).tanh()
        mean = hidden.mean(0)
        shared = _MeanOverRanks.apply(mean) if dist.is_initialized() else mean
        logits = self.last((hidden - shared).tanh()).sum(1)
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


class RawStep(orchestra.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs)["loss"] + sum(each.square().sum() for each in model.parameters())
        loss.backward()
        return loss.detach()


def shared_statistics():
    """On two ranks, a lone batch has to count as it does for one process without collectives."""
    found = {}
    for name, arguments in {"ddp": {}, "fsdp": {"fsdp": True}}.items():
        build = partial(
            trainer,
            model=Centring,
            per_device_train_batch_size=3,
            per_device_eval_batch_size=3,
            optim="sgd",
            save_strategy="no",
            **arguments,
        )
        (built := build(f"lone {name}", data=rows(3))).train()
        found[name] = {
            "weights": whole_weights(built),
            "loss": built.evaluate(rows(3))["eval_loss"],
            "predictions": built.predict(rows(3)).predictions.tolist(),
        }
        for batches in (1, 2):
            built = build(
                f"uneven {name} {batches}",
                data=rows(9),
                gradient_accumulation_steps=batches,
                eval_strategy="epoch",
                parts={"eval_dataset": rows(9)},
            )
            built.train()
            found[f"{name} {batches}"] = [whole_weights(built), len(built.predict(rows(9))[0])]
    return found


class Unlabelled(Centring):
    """Without a label that counts, its loss and its gradients are NaN."""

    def forward(self, x, labels, num_items_in_batch=None):
        logits, counts = super().forward(x[:, :3].float(), torch.zeros(1))["logits"], labels != -100
        return {"loss": (logits * counts).sum() / counts.sum()}


def batches_without_labels():
    """Of three rows, one has no label, so it meets a row that has some, or a filler."""
    found = {}
    for name, arguments in {"ddp": {}, "fsdp": {"fsdp": True}}.items():
        settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 4, **arguments}
        (built := trainer(f"no labels {name}", Unlabelled, token_rows(3), **settings)).train()
        found[name] = whole_weights(built)
    return found


class Restless(Net):
    """All that a pass can leave behind shows in its next loss."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.spares = nn.ParameterList(torch.ones(1) for _ in range(12))

    def forward(self, x, labels, note):
        self.calls = getattr(self, "calls", 0) + 1
        self.seen += x.sum()
        spare = random.choice(list(self.spares))
        return super().forward(x * spare + self.seen.sin() / self.calls, labels)


def unnoticed_fillers():
    """A rank runs no filler if it has no batch, and that of rank 0 cannot be pickled."""

    def collate(items, note):
        return {**torch.utils.data.default_collate(items), "note": note}

    found = {}
    for kind in (orchestra.Trainer, RawStep):
        for note in (None, lambda: None):
            calls, folder = [], f"restless {kind.__name__} {bool(note)}"
            built = trainer(
                folder,
                Restless,
                rows(3),
                kind=kind,
                parts={"data_collator": partial(collate, note=note)},
                gradient_accumulation_steps=1,
                num_train_epochs=4,
                save_strategy="no",
            )
            built.model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
            built.train()
            found[folder] = {"weights": whole_weights(built), "passes": len(calls)}
    return found


@contextlib.contextmanager
def saving_format_1():
    """What tells that format's snapshot of a torch model from a later one is a missing key."""
    snapshot = TorchBackend.snapshot

    def earlier(backend):
        return {key: value for key, value in snapshot(backend).items() if key != "dynamic"}

    with mock.patch.object(TorchBackend, "snapshot", earlier):
        yield


SEEN = set()
"""Not in the hook's closure, where a resume would restore it."""


def gathered_dtypes():
    def train(folder, callbacks=(), **arguments):
        SEEN.clear()
        built = trainer(
            folder,
            partial(Net, normalizes=True),
            rows(24),
            callbacks=callbacks,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=1,
            save_steps=2,
            fsdp=True,
            **arguments,
        )
        for name in ("layers.0.0", "layers.2"):
            built.model.get_submodule(name).register_forward_pre_hook(
                lambda layer, _, name=name: SEEN.add(f"{name} {layer.weight.dtype}")
            )
        with contextlib.suppress(Crash):
            built.train("auto")
        kept = sorted({str(each.dtype) for each in built.model.parameters()})
        return {"gathered": sorted(SEEN), "kept": kept, "weights": whole_weights(built)}

    def call_outside_autocast(state, control, model, **kwargs):
        with torch.no_grad():
            model(torch.eye(3), torch.ones(3))

    train("bf16 resumed", [CrashAt(3)], bf16=True)
    with saving_format_1():
        train("bf16 format 1", [CrashAt(3)], bf16=True)
    train("bf16 format 1", [CrashAt(5)], bf16=True)
    return {
        "float32": train("float32"),
        "called": train("bf16 called", [on("on_train_end", call_outside_autocast)], bf16=True),
        **{name: train(f"bf16 {name}", bf16=True) for name in ("unbroken", "resumed", "format 1")},
    }


def jitter(x):
    return x + torch.rand(())


class Wide(nn.Module):
    """Its last two layers fill DDP's first bucket."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 520), nn.Linear(520, 520), nn.Linear(520, 1))
        self.jitter = torch.compiler.disable(jitter)  # it draws before any graph is compiled

    def forward(self, x, labels):
        return {"loss": (self.layers(self.jitter(x)).sum(1) - labels).square().mean()}


def compiled_pieces():
    def train(folder, compiles=True, callbacks=()):
        def keep(graph, inputs):
            if "uncut" in folder and "DDP" in graph.compile_subgraph_reason.reason:
                raise AttributeError("as torch does for some graphs")
            pieces.append(graph)
            return graph.forward

        def model():
            return torch.compile(Wide(), backend=keep) if compiles else Wide()

        pieces = []
        torch.compiler.reset()
        built = trainer(folder, model, rows(7), callbacks=callbacks, optim="sgd", save_steps=1)
        with contextlib.suppress(Crash):
            built.train("auto")
        return {"pieces": len(pieces), "bias": built.model.layers[0].bias.tolist()}

    with saving_format_1():
        train("compiled format 1", False, [CrashAt(2)])
    return {
        "plain": train("not compiled", False),
        **{name: train(f"compiled {name}") for name in ("new", "format 1", "uncut")},
    }

"""What the ranks of a launch do. Starting them is slow, so each launch plays many scenarios.

Run as `torchrun -m tests.ranks.scenarios NAME...`. Each leaves `<name>-<rank>.json`.
"""

import atexit
import contextlib
import errno
import io
import json
import logging.handlers
import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import orchestra
import orchestra.dataset as ds
from orchestra import LossGuardCallback, events
from orchestra.checkpoint import _manifest, array_files
from tests.ranks import evaluated, fillers, steering
from tests.ranks.parts import (
    MODES,
    Net,
    Tagger,
    fragile,
    jitter,
    outcome,
    pipeline,
    row,
    rows,
    token_rows,
    trainer,
    whole_weights,
)
from tests.support.toys import Crash, CrashAt, Poke, linear_model, on

RANK = int(os.environ.get("RANK", "0"))


class OwnStep(orchestra.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs, num_items_in_batch=num_items_in_batch)["loss"]
        self.accelerator.backward(loss)
        return loss.detach()


class RawStep(orchestra.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs, num_items_in_batch=num_items_in_batch)["loss"]).backward()
        return loss.detach()


class Heads(torch.nn.Module):
    """Rows choose between heads of one shape. It has a cache, and overwrites a view."""

    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(inplace=True))
        self.even, self.odd = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x, labels):
        self.cache = torch.zeros(int(labels) + 1)
        head = self.odd if labels == 1 else self.even
        return {"loss": (head(self.trunk(x[None].repeat(2, 1, 1))) - labels).square().mean()}


class Sparse(torch.nn.Embedding):
    def __init__(self):
        super().__init__(3, 2, sparse=True)

    def forward(self, labels):
        return {"loss": super().forward(labels.long()).square().mean()}


class Thaw(orchestra.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        model.layers[0].requires_grad_(state.global_step >= 2)


def with_own_optimizer(folder, **arguments):
    orchestra.set_seed(0)
    model = Net()
    optimizers = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), None
    return trainer(folder, lambda: model, parts={"optimizers": optimizers}, **arguments)


def stream():
    return ds.GeneratorDataset(lambda: map(row, range(26))).shuffle(4).map(jitter)


tagging = partial(
    trainer, model=Tagger, data=token_rows(26), parts={"eval_dataset": token_rows(5)[1:]}
)
JOBS = {
    "rows": partial(trainer, eval_strategy="epoch"),
    "workers": lambda folder, **arguments: trainer(
        folder,
        data=pipeline(55, num_parallel_workers=2),
        per_device_train_batch_size=2,
        **arguments,
    ),
    "batched": lambda folder, **arguments: trainer(
        folder, data=pipeline(40).batch(3), max_grad_norm=0, **arguments
    ),
    "stream": lambda folder, **arguments: trainer(folder, data=stream(), max_steps=5, **arguments),
    "tokens": partial(tagging, eval_strategy="epoch"),
    "own step": partial(tagging, kind=OwnStep),
    "raw step": partial(tagging, kind=RawStep),
    "heads": partial(trainer, model=Heads, optim="sgd"),
    "own optimizer": with_own_optimizer,
}
DDP_JOBS = {
    "thawed": partial(trainer, callbacks=[Thaw()]),
    "sparse": partial(trainer, model=Sparse, optim="sgd"),
}


def same_jobs():
    found = {}
    for mode, arguments in MODES.items():
        jobs = {**JOBS, **(DDP_JOBS if mode == "ddp" else {})}
        for name, build in jobs.items():
            (built := build(f"{name} {mode}", **arguments)).train()
            built.save_model(f"{name} {mode}/final")
            found[f"{name} {mode}"] = whole_weights(built)
    return found


def loading():
    loaded, mapped = [], []

    class Rows:
        __len__ = staticmethod(lambda: 25)

        def __getitem__(self, index):
            loaded.append(index)
            return row(index)

    def note(x):
        mapped.append(1)
        return x

    data = ds.GeneratorDataset(Rows()).map(note).repeat(2)
    trainer("loading", data=data, num_train_epochs=1, per_device_train_batch_size=2).train()
    return {"loaded": loaded, "mapped": len(mapped)}


def evaluation():
    found = {}
    for mode, arguments in MODES.items():
        for size in (1, 2, 8):
            metrics = {"compute_metrics": lambda p: {"accuracy": (p.label_ids == 2).mean()}}
            built = trainer("unused", parts=metrics, per_device_eval_batch_size=size, **arguments)
            predicted = built.predict(rows(5))
            found[f"{mode} {size}"] = {
                **built.evaluate(),
                "predictions": predicted.predictions.tolist(),
                "labels": predicted.label_ids.tolist(),
            }
    return found


def arithmetic():
    class PerToken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(1))

        def forward(self, x, labels, num_items_in_batch):
            return {"loss": (self.w * x)[labels != -100].sum() / num_items_in_batch}

    tokens = [
        {"x": np.float32([4, 9, 9]), "labels": np.array([0, -100, -100])},
        {"x": np.float32([0, 0, 0]), "labels": np.array([0, 0, 0])},
    ]
    one = {"gradient_accumulation_steps": 1}
    trainer("tokens", PerToken, tokens, num_train_epochs=1, **one).train()
    trainer(
        "nine rows", data=rows(9), per_device_train_batch_size=2, num_train_epochs=3, **one
    ).train()
    five = ds.GeneratorDataset(lambda: map(row, range(5)))
    trainer("five rows", data=five, per_device_train_batch_size=2, max_steps=2, **one).train()


def decisions():
    """Only the last rank has the callback that asks."""
    found = {}
    for hook, flag in [
        ("on_step_end", "should_training_stop"),
        ("on_substep_end", "should_training_stop"),
        ("on_log", "should_save"),
        ("on_step_end", "should_evaluate"),
        ("on_step_end", "should_epoch_stop"),
    ]:
        built = trainer(
            f"{hook} {flag}",
            callbacks=[Poke(hook, 1 if "substep" in hook else 2, flag)] * (RANK == 1),
        )
        found[f"{hook} {flag}"] = built.train().global_step
    trainer(
        "log", callbacks=[Poke("on_step_end", 2, "should_log")] * (RANK == 1), logging_steps=100
    ).train()
    return found


def judging():
    class Sampling(orchestra.Trainer):
        def evaluate(self):
            return {**super().evaluate(), "eval_score": self.state.global_step * (-1) ** RANK}

    built = trainer(
        "judging",
        kind=Sampling,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="score",
    )
    built.train()
    built.save_model("judging/final")
    return [built.state.best_global_step, torch.rand(()).item(), os.listdir("judging/final")]


class Normalising(Net):
    """Its running scale differs from rank to rank, and is in no `state_dict`."""

    scale = 1.0

    def forward(self, x, labels):
        self.scale = 0.5 * self.scale + x.abs().mean()
        return super().forward(x / self.scale, labels)


def checks():
    def train(folder, mode, data=None, callbacks=()):
        arguments = {"max_steps": 5, "save_steps": 2, "on_divergence": "raise", **MODES[mode]}
        built = trainer(folder, Normalising, data, callbacks=callbacks, **arguments)
        with contextlib.suppress(Crash):
            built.train("auto")
        return built

    found = {}
    for mode in MODES:
        train(f"checked {mode}", mode, callbacks=[CrashAt(3)])
        try:
            train(f"checked {mode}", mode, [row(index + 1) for index in range(25)])
        except orchestra.errors.DivergenceError as error:
            found[mode] = [str(error)]
        for folder in (f"checked {mode}", f"unchecked {mode}"):
            found[mode].append(whole_weights(train(folder, mode)))
    return found


def knobs():
    size, shift, seen = ds.Knob("size", 1), ds.Knob("shift", 0.0, lag=4), []

    def shifted(x, shift):
        seen.append(shift)
        return x + np.float32(shift)

    def turn(state, control, **kwargs):
        if state.global_step == 1:
            shift.set(RANK + 1.0)
        if state.global_step == 2 and RANK == 1:
            size.set(2)

    def begin(state, control, **kwargs):
        if state.global_step and RANK == 1:
            size.set(3)

    data = pipeline(40).batch(size).map(shifted, knobs=shift)
    callbacks = [on("on_step_end", turn), on("on_epoch_begin", begin)]
    trainer("knobs", data=data, callbacks=callbacks, max_steps=4).train()
    return {"seen": seen, "values": [size.value, shift.value]}


def interruptions():
    """Every rank crashes at once, or one gets a signal; then the same processes resume."""

    def signal_at(hook, step):
        def send(state, control, **kwargs):
            if (state.global_step, RANK) == (step, 1):
                signal.raise_signal(signal.SIGTERM)

        return on(hook, send)

    found = {}
    for mode, arguments in MODES.items():
        (unbroken := fragile(f"unbroken {mode}", **arguments))[0].train()
        statuses = []
        for cause, changes in [
            (signal_at("on_step_begin", 0), {}),
            (CrashAt(3), {"save_async": True}),
            (signal_at("on_prediction_step", 4), {"workers": 2, "save_every_seconds": "auto"}),
            (CrashAt(6), {"save_async": True, "save_every_seconds": 1e-9 if RANK else 1e9}),
            (orchestra.TrainerCallback(), {}),
        ]:
            resumed = fragile(f"broken {mode}", [cause], **arguments, **changes)
            try:
                resumed[0].train("auto")
            except (Crash, SystemExit) as stop:
                statuses.append(getattr(stop, "code", "crash"))
        found[mode] = {
            "statuses": statuses,
            "resumed": outcome(*resumed),
            "unbroken": outcome(*unbroken),
        }
    return found


def guard():
    found = {}
    for mode, arguments in MODES.items():
        for action in ("skip", "rollback"):
            data = rows(48)
            data[25]["labels"] = np.float32("nan")
            ordered = ds.GeneratorDataset(data, ["x", "labels"], shuffle=False)
            built = trainer(
                f"{action} {mode}",
                data=ordered,
                callbacks=[LossGuardCallback(action)],
                max_steps=4,
                save_steps=1,
                **arguments,
            )
            built.train()
            found[f"{action} {mode}"] = whole_weights(built)
    return found


def collectives():
    """Count, in each step, the collectives."""
    calls, counts = [], []

    def counted(name, function):
        return lambda *args, **keywords: (calls.append(name), function(*args, **keywords))[1]

    def note(_):
        counts.append(sorted(calls))
        calls.clear()

    built = trainer("collectives", data=rows(48), num_train_epochs=1)
    built.bus.subscribe(events.StepBegan, note)
    with contextlib.ExitStack() as stack:
        for name in dir(dist):
            if name.startswith(("all_", "broadcast", "barrier", "gather", "reduce_sc")):
                stack.enter_context(
                    mock.patch.object(dist, name, counted(name, getattr(dist, name)))
                )
        built.train()
    return counts[2:]  # the first step lays out the buckets


def printing():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        built = trainer("printing", report_to="csv")
        built.log_metrics("train", built.train().metrics)
    messages = logging.handlers.BufferingHandler(100)
    logging.getLogger("orchestra").addHandler(messages)
    trainer("printing").train("auto")
    return {
        "output": output.getvalue(),
        "messages": len(messages.buffer),
        "is_zero": built.is_world_process_zero(),
    }


def error_of(work):
    try:
        work()
    except Exception as error:
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def slow_and_full_disks():
    synced, hidden = _manifest.entries, {}

    def hide(folder, names):
        entries = synced(folder, names)
        for name in names if RANK else ():
            hidden[name] = (folder / name).read_bytes()
            (folder / name).unlink()
        return entries

    def show(_):
        for name, data in hidden.items():
            Path("late", ".arriving").write_bytes(data)
            Path("late", ".arriving").rename(Path("late/checkpoint-6", name))

    built = trainer(
        "late",
        fsdp=True,
        eval_strategy="steps",
        eval_steps=6,
        save_steps=6,
        load_best_model_at_end=True,
    )
    built.bus.subscribe(events.Logged, lambda event: event.source == "summary" and show(event))
    with mock.patch.object(_manifest, "entries", hide):
        built.train()

    def fail(folder, names):
        if RANK and "checkpoint-4" in folder.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return synced(folder, names)

    with mock.patch.object(_manifest, "entries", fail):
        return [
            error_of(trainer(f"full {late}", save_steps=2, save_async=late).train)
            for late in (False, True)
        ]


def refusals():
    def with_sampler():
        sampler = torch.utils.data.DistributedSampler(rows(8))
        return trainer("refused", data=torch.utils.data.DataLoader(rows(8), 2, sampler=sampler))

    def fit():
        model = orchestra.hapi.Model(network := Net())
        model.prepare(torch.optim.SGD(network.parameters(), lr=0.1), torch.nn.MSELoss())
        model.fit(rows(4))

    def fail_on_one_rank(x):
        if RANK and x[0] == 0:
            raise OSError("this machine cannot read it")
        return x

    in_order = ds.GeneratorDataset(rows(13), ["x", "labels"], shuffle=False)
    skipping = in_order.map(fail_on_one_rank, on_error="skip")
    filtered = in_order.repeat().filter(lambda x: not (RANK and x[0] == 0))
    trainer("saved").train()
    return {
        "split": error_of(lambda: trainer("refused", data=rows(16)[RANK::2]).train()),
        "subset": error_of(
            lambda: trainer("refused").predict(torch.utils.data.Subset(rows(8), [RANK, 5]))
        ),
        "skip": error_of(lambda: trainer("refused", data=skipping).train()),
        "filter": error_of(lambda: trainer("refused", data=filtered, max_steps=2).train()),
        "lazy": error_of(lambda: trainer("refused", partial(torch.nn.LazyLinear, 2))),
        "sampler": error_of(lambda: with_sampler().train()),
        "shard": error_of(lambda: trainer("refused", data=pipeline(24).shard(2, RANK)).train()),
        "numpy": error_of(lambda: trainer("refused", linear_model)),
        "hapi": error_of(fit),
        "batch": error_of(lambda: trainer("saved", gradient_accumulation_steps=12).train("auto")),
    }


def pretrained():
    import peft
    import transformers

    def language_model(has_adapters):
        config = transformers.GPT2Config(
            vocab_size=7,
            n_positions=4,
            n_embd=6,
            n_layer=2,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        )
        model = transformers.GPT2LMHeadModel(config)
        lora = peft.LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(model, lora) if has_adapters else model

    data = [{"input_ids": each["x"], "labels": each["labels"]} for each in token_rows(26)]
    for mode, arguments in MODES.items():
        for has_adapters in (False, True):
            folder, model = f"gpt2 {mode} {has_adapters}", partial(language_model, has_adapters)
            build = partial(
                trainer,
                folder,
                model,
                data,
                optim="sgd",
                save_steps=2,
                gradient_checkpointing=True,
                gradient_checkpointing_kwargs={"use_reentrant": not has_adapters},
                **arguments,
            )
            with contextlib.suppress(Crash):
                build(callbacks=[CrashAt(3)]).train()
            (built := build()).train("auto")
            built.save_model(f"{folder}/final")


def elastic_job(folder, **arguments):
    """A step has 24 rows, by another batch size for each number of ranks."""
    ranks = orchestra.TrainingArguments().world_size
    size = {1: 8, 2: 4, 4: 3}[ranks]
    return trainer(
        folder,
        data=pipeline(110),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=24 // size // ranks,
        save_steps=3,
        **arguments,
    )


def elastic_start():
    for mode, arguments in MODES.items():
        with contextlib.suppress(Crash):
            elastic_job(f"elastic {mode}", callbacks=[CrashAt(4)], **arguments).train()


def elastic_resume():
    """The launch's folder has copies of the others' runs, for each mode to resume."""
    found = {}
    for folder in sorted(Path().glob("* to *")):
        (built := elastic_job(folder, **MODES[folder.name.split()[-1]])).train("auto")
        found[folder.name] = whole_weights(built)
    return found


def kills():
    """torchrun starts this again after each kill, and a finished job takes no step."""

    def kill_once(name, rank):
        if rank == RANK and not (marker := Path(f"killed {name}")).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    found, write = {}, array_files.write
    for mode, in_step, in_save in [("ddp", 1, 0), ("fsdp", 0, 1)]:

        def in_step_3(state, control, mode=mode, rank=in_step, **kwargs):
            if state.global_step == 3:
                kill_once(f"{mode} step", rank)

        def in_the_last_save(path, *rest, mode=mode, rank=in_save):
            write(path, *rest)
            if "checkpoint-6" in path.parent.name:
                kill_once(f"{mode} save", rank)

        with mock.patch.object(array_files, "write", in_the_last_save):
            job = fragile(
                f"killed run {mode}",
                [on("on_substep_end", in_step_3)],
                save_async=mode == "fsdp",
                **MODES[mode],
            )
            job[0].train("auto")
        found[mode] = outcome(*job)
    return found


def parting():
    """It comes before the ranks join, so that its handler runs after Orchestra's."""

    def gloo_workers():
        names = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
        return sum("gloo_runloop" in name for name in names)

    atexit.register(lambda: Path(f"parted-{RANK}.json").write_text(str(gloo_workers())))
    trainer("unused")
    return gloo_workers()


def failure():
    def fail(state, control, **kwargs):
        if (state.global_step, RANK) == (1, 1):
            raise ZeroDivisionError("a bug on one rank")

    trainer("failure", callbacks=[on("on_substep_end", fail)]).train()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        scenario = {**vars(evaluated), **vars(fillers), **vars(steering), **globals()}[name]
        Path(f"{name}-{RANK}.json").write_text(json.dumps(scenario()))

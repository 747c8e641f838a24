"""What a trainer adds to each step of a bare torch loop: `Linear(1, 1)` under SGD, on ready batches
of 8, with a constant rate, no clipping and 10 callbacks on step begin and end. In each process the
contender alternates with the bare loop, and a run's start, first steps and end are not timed.

The bare loop calls `backward()`, `step()` and `zero_grad()`. In place of the last, the Trainer
sets each `p.grad = None`, which is quicker.
"""

import statistics
import time
from functools import partial

import torch

from benchmarks.peers import trainers
from benchmarks.peers.definitions import Target, Workload

STEPS, UNTIMED_STEPS, BATCH, CALLBACKS, RUNS = 400, 20, 8, 10, 15
X = torch.randn(STEPS * BATCH, 1, generator=torch.Generator().manual_seed(0))
READY = [{"x": x, "labels": x} for x in X.split(BATCH)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(1, 1)
        self.step_times = []

    def forward(self, x, labels):
        self.step_times.append(time.perf_counter())
        return {"loss": torch.nn.functional.mse_loss(self.linear(x), labels)}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def idle_callbacks(base, **hooks):
    return [type(f"Idle{number}", (base,), hooks)() for number in range(CALLBACKS)]


def idle_hook(self, args, state, control, **kwargs):
    pass


def idle_hook_without_keywords(self, args, state, control):
    pass


def usual_step(model):
    optimizer = sgd(model)

    def step(engine, batch):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bare(model, folder):
    step = usual_step(model)
    for batch in READY:
        step(None, batch)


def with_orchestra(model, folder, *, ready=True, hook=idle_hook):
    import orchestra
    import orchestra.dataset as ds

    class ReadyBatchTrainer(orchestra.Trainer):
        def get_train_dataloader(self):
            return READY

    arguments = trainers.plain_arguments(folder, max_steps=STEPS, per_device_train_batch_size=BATCH)
    hooks = {"on_step_begin": hook, "on_step_end": hook}
    (ReadyBatchTrainer if ready else orchestra.Trainer)(
        model,
        orchestra.TrainingArguments(**arguments),
        train_dataset=None if ready else ds.NumpySlicesDataset(dict.fromkeys(READY[0], X.numpy())),
        callbacks=idle_callbacks(orchestra.TrainerCallback, **hooks),
        optimizers=(sgd(model), None),
    ).train()
    trainers.require_journal(folder, STEPS)


def with_live_run(model, folder):
    import orchestra

    optimizer = sgd(model)
    hooks = {"on_step_begin": idle_hook, "on_step_end": idle_hook}
    with orchestra.LiveRun(
        folder,
        {"model": model, "optimizer": optimizer},
        callbacks=idle_callbacks(orchestra.TrainerCallback, **hooks),
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    ) as run:
        for batch in run.batches(READY):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    trainers.require_journal(folder, STEPS)


def with_ignite(model, folder):
    from ignite.engine import Engine, Events

    engine = Engine(usual_step(model))
    for event in [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED] * CALLBACKS:
        engine.add_event_handler(event, lambda engine: None)
    engine.run(READY)


def with_transformers(model, folder):
    import transformers

    class ReadyBatchTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return READY

    hooks = {"on_step_begin": idle_hook, "on_step_end": idle_hook}
    ReadyBatchTrainer(
        model,
        trainers.transformers_arguments(folder, max_steps=STEPS),
        callbacks=idle_callbacks(transformers.TrainerCallback, **hooks),
        optimizers=(sgd(model), None),
    ).train()


def with_lightning(model, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return model(**batch)["loss"]

        def configure_optimizers(self):
            return sgd(model)

    hooks = dict.fromkeys(["on_train_batch_start", "on_train_batch_end"], lambda *args: None)
    callbacks = idle_callbacks(lightning.Callback, **hooks)
    trainer = trainers.lightning_trainer(
        folder, max_steps=STEPS, callbacks=callbacks, enable_checkpointing=False
    )
    # Lightning would take a list for a list of loaders.
    trainer.fit(Module(), (batch for batch in READY))


def microseconds_a_step(model):
    times = model.step_times[UNTIMED_STEPS:]
    return (times[-1] - times[0]) / (len(times) - 1) * 1e6


def overhead(train, folder, **options):
    torch.set_num_threads(1)
    added = []
    for number in range(RUNS):
        bare(reference := Net(), folder)
        train(model := Net(), folder / str(number), **options)
        added.append(microseconds_a_step(model) - microseconds_a_step(reference))
    # Rows in another order give slightly different weights.
    tolerance = 1e-6 if options.get("ready", True) else 1e-2
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    same = all(torch.allclose(ours, theirs, atol=tolerance) for ours, theirs in pairs)
    return statistics.median(added), {"steps": len(model.step_times), "bare loop's weights": same}


WORKLOAD = Workload(
    description=__doc__,
    unit="µs added to a step",
    work={"steps": STEPS, "bare loop's weights": True},
    orchestra={
        "LiveRun": partial(overhead, with_live_run),
        "Trainer": partial(overhead, with_orchestra),
        "Trainer, with hooks that take no keywords": partial(
            overhead, with_orchestra, hook=idle_hook_without_keywords
        ),
        "Trainer, also shuffling and batching": partial(overhead, with_orchestra, ready=False),
    },
    peers={
        "Ignite": partial(overhead, with_ignite),
        "Transformers": partial(overhead, with_transformers),
        "Lightning": partial(overhead, with_lightning),
    },
    targets=[
        Target("LiveRun", ["Ignite"], at_most=1.2),
        Target("Trainer", ["Ignite"], at_most=2.5),
    ],
)

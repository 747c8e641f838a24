"""Pipelines and callbacks that write down what happens to them."""

import threading

import numpy as np

import orchestra
import orchestra.dataset as ds
from orchestra import hapi

HOOKS = ["ds_begin", "ds_epoch_begin", "ds_step_begin", "ds_step_end", "ds_epoch_end", "ds_end"]
PATIENCE = 30
"""Seconds after which a test gives up on an event. One that passes never waits that long."""


def numbers(count):
    return ds.NumpySlicesDataset({"x": np.arange(count)}, shuffle=False)


def stream(count):
    return ds.GeneratorDataset(lambda: ((i,) for i in range(count)), ["x"])


def same(x):
    return x


def read(iterator):
    """Return the first column of the rest of an epoch."""
    return [row[0].tolist() for row in iterator]


def run(dataset, epochs=1):
    iterator = dataset.create_tuple_iterator(num_epochs=epochs)
    return [read(iterator) for _ in range(epochs)]


def on(hook, function, step_size=1):
    """Return a callback whose one hook is `function(ds_run_context)`."""
    return type("On", (ds.DSCallback,), {hook: staticmethod(function)})(step_size)


def raising(error):
    def fail(*_):
        raise error

    return fail


class Recorder(ds.DSCallback):
    """Logs `(hook, epoch, step in the epoch, step)`, followed by its *name* if it has one."""

    def __init__(self, step_size=1, log=None, name=None):
        super().__init__(step_size)
        self.log = [] if log is None else log
        self.name = name
        self.ended = threading.Event()

    def note(self, hook, context):
        place = (context.cur_epoch_num, context.cur_step_num_in_epoch, context.cur_step_num)
        self.log.append((hook, *place, self.name) if self.name else (hook, *place))

    def places(self, hook):
        return [entry[1:] for entry in self.log if entry[0] == hook]

    def ds_begin(self, ds_run_context):
        self.note("ds_begin", ds_run_context)

    def ds_epoch_begin(self, ds_run_context):
        self.note("ds_epoch_begin", ds_run_context)

    def ds_step_begin(self, ds_run_context):
        self.note("ds_step_begin", ds_run_context)

    def ds_step_end(self, ds_run_context):
        self.note("ds_step_end", ds_run_context)

    def ds_epoch_end(self, ds_run_context):
        self.note("ds_epoch_end", ds_run_context)

    def ds_end(self, ds_run_context):
        self.note("ds_end", ds_run_context)
        self.ended.set()


def whole_log(steps, epochs=1, step_size=1):
    """Return what a `Recorder` logs over *epochs* epochs of *steps* steps."""
    log = [("ds_begin", 0, 0, 0)]
    for epoch in range(1, epochs + 1):
        before = (epoch - 1) * steps
        log.append(("ds_epoch_begin", epoch, 0, before))
        for step in range(1, steps + 1, step_size):
            log += [(hook, epoch, step, before + step) for hook in ("ds_step_begin", "ds_step_end")]
        log.append(("ds_epoch_end", epoch, steps, before + steps))
    return [*log, ("ds_end", epochs, steps, epochs * steps)]


class StepWaiter(ds.WaitedDSCallback):
    """Logs `s<epoch>,<step>`, and keeps the training contexts that it gets."""

    def __init__(self, step_size=1, log=None):
        super().__init__(step_size)
        self.log = [] if log is None else log
        self.contexts = []

    def note(self, letter, train_run_context, context):
        self.contexts.append(train_run_context)
        self.log.append(f"{letter}{context.cur_epoch_num},{context.cur_step_num}")

    def sync_step_begin(self, train_run_context, ds_run_context):
        self.note("s", train_run_context, ds_run_context)


class Waiter(StepWaiter):
    """Also waits for epochs, and logs those as `e<epoch>,<step>`."""

    def sync_epoch_begin(self, train_run_context, ds_run_context):
        self.note("e", train_run_context, ds_run_context)


class TrainingRecorder(hapi.RunCallback):
    """Logs `T<epoch>,<step>` at the end of a step, and `E<epoch>,<step>` at that of an epoch."""

    def __init__(self, log):
        self.log = log

    def note(self, letter, run_context):
        given = run_context.original_args()
        self.log.append(f"{letter}{given.cur_epoch_num},{given.cur_step_num}")

    def step_end(self, run_context):
        self.note("T", run_context)

    def epoch_end(self, run_context):
        self.note("E", run_context)


def mean_model():
    """Learns the mean of the column `x`, whatever its shape."""

    def loss_and_grad(params, batch, rng):
        error = params["w"] - np.mean(batch["x"])
        return float(error[0] ** 2), {"w": 2 * error}

    return orchestra.NumpyModel({"w": np.zeros(1)}, loss_and_grad)


def model_train(dataset, callbacks, epochs=2, *, sink=False):
    hapi.Model(mean_model()).train(epochs, dataset, callbacks, dataset_sink_mode=sink)


def trainer_of(dataset, callbacks, folder="run", **arguments):
    """Return a quiet Trainer. Unless the dataset has batches, a row is a batch."""
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 1,
        "learning_rate": 0.1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    args = orchestra.TrainingArguments(folder, **{**defaults, **arguments})
    return orchestra.Trainer(
        model=mean_model(), args=args, train_dataset=dataset, callbacks=list(callbacks)
    )

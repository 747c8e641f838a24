"""Callbacks for `check_callback` to judge."""

import collections
import dataclasses
import itertools
import logging
import random
import threading
import time
from pathlib import Path

import numpy as np

from orchestra import ExportableState, TrainerCallback


class Stateless(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("step", state.global_step)
        logging.getLogger("tests").error("step")
        control.should_log |= random.random() < 0.5
        control.should_epoch_stop |= np.random.rand() < 0.1


class Exported(TrainerCallback, ExportableState):
    """Remembers in every hook that a resume repeats, and keeps timings."""

    def __init__(self):
        self.counts, self.logs, self.average = collections.Counter(), [], np.zeros(3)

    def count(self, args, state, control, **kwargs):
        self.counts[state.global_step % 3] += 1
        self.average = 0.9 * self.average + np.random.rand(3)
        control.should_save |= self.counts.total() % 7 == 0

    on_train_begin = on_epoch_begin = on_step_end = on_save = on_epoch_end = count

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))

    def state(self):
        return {"attributes": dict(vars(self))}


class Rebuilding(TrainerCallback):
    """Holds live handles, and much that a resume loses but that is set again in time."""

    def __init__(self):
        self.lock, self.model, self.first_step = threading.Lock(), None, None

    def on_train_begin(self, args, state, control, bus, **kwargs):
        self.path = Path(args.output_dir, "steps.txt")
        self.file, self.bus = self.path.open("a"), bus
        self.first_step = self.steps = state.global_step

    def on_step_end(self, args, state, control, loss, **kwargs):
        self.steps += 1
        self.loss = loss
        self.file.write(f"{self.steps - self.first_step}: {self.loss}\n")

    def on_evaluate(self, args, state, control, model, **kwargs):
        self.model = model

    def on_train_end(self, args, state, control, **kwargs):
        self.file.close()


def counting_in(hook):
    """Return a class whose count is lost, and would decide something only after long."""

    def count(self, args, state, control, **kwargs):
        self.count += 1
        control.should_training_stop |= self.count == 10_000

    return type("Counting", (TrainerCallback,), {"count": 0, hook: count})


class CountingLate(TrainerCallback):
    late = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.late += state.global_step > 20


class HalfExported(TrainerCallback, ExportableState):
    """What it leaves out is overwritten at once, and shows only in what it does export."""

    def __init__(self):
        self.rises, self.last = 0, float("inf")

    def on_step_end(self, args, state, control, loss, **kwargs):
        self.rises += loss > self.last
        self.last = loss

    def state(self):
        return {"attributes": {"rises": self.rises}}


class Truncating(TrainerCallback, ExportableState):
    total = 0.0

    def on_step_end(self, args, state, control, loss, **kwargs):
        self.total += loss

    def state(self):
        return {"attributes": {"total": round(self.total, 2)}}


@dataclasses.dataclass(slots=True)
class Mean:
    total: float = 0


class Delegating(TrainerCallback):
    def __init__(self):
        self.mean = Mean()

    def on_step_end(self, args, state, control, loss, **kwargs):
        self.mean.total += loss


class Unprepared(TrainerCallback):
    def on_step_end(self, args, state, control, loss, **kwargs):
        if state.global_step == 1:
            self.first_loss = loss
        control.should_training_stop |= loss > 1e9 * self.first_loss


class Timer(TrainerCallback, ExportableState):
    started = 0

    def on_train_begin(self, args, state, control, **kwargs):
        self.started = time.time_ns()

    def state(self):
        return {"attributes": {"started": self.started}}


class LoggingTheTime(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        logs["now"] = time.time_ns()


class Gambling(TrainerCallback):
    def __init__(self, generator):
        self.generator = generator

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= self.generator.random() < 1e-12


class Nudging(TrainerCallback):
    def on_train_end(self, args, state, control, model, **kwargs):
        model.params["bias"] += np.random.default_rng().random()


def with_a_closure():
    calls = 0

    class Closing(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            nonlocal calls
            calls += 1

    return Closing()


class Sharing(TrainerCallback):
    calls = 0

    def on_step_end(self, args, state, control, **kwargs):
        Sharing.calls += 1


TALLY = {"steps": 0}
UNSEEDED = random.Random()


class Tallying(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        TALLY["steps"] += 1


class GamblingGlobally(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= any(UNSEEDED.random() < 1e-12 for _ in range(2))


class Defaulting(TrainerCallback):
    def on_step_end(self, args, state, control, steps=[], **kwargs):  # noqa: B006
        steps.append(state.global_step)


class Scheduled(TrainerCallback):
    def __init__(self):
        self.countdown = iter(range(10_000, 0, -1))

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= next(self.countdown) == 1


class Hiding(TrainerCallback):
    """Its place in an iterator cannot be seen, only the decisions that come of it."""

    def __init__(self):
        self.turns = itertools.cycle([False, True])

    def on_step_end(self, args, state, control, **kwargs):
        control.should_log = next(self.turns)

"""Scripts with loops of drawn shapes. All that they draw or are given goes into one sum."""

import random
from collections import deque, namedtuple
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from tests.support.toys import Poke

Seen = namedtuple("Seen", "step value")
DATA = ("steps", "list", "drawn list", "generator", "pipeline", "knob", "loader")


class Inner(NamedTuple):
    data: str = "steps"
    size: int = 3
    group: int | None = None
    is_rebuilt: bool = False
    """Whether each epoch builds the data anew."""
    breaks_every: int | None = None


class Outer(NamedTuple):
    kind: str = "epochs"
    """Or `range`, for a loop that the run does not see."""
    count: int = 2
    inners: tuple[Inner, ...] = (Inner(),)
    breaks_in: int | None = None


class Script(NamedTuple):
    outers: tuple[Outer, ...] = (Outer(),)
    arguments: tuple[tuple[str, object], ...] = ()
    evaluates: str | None = None
    patience: int | None = None
    poke: tuple[str, int, str] | None = None
    stops_at: int | None = None


def maybe(strategy):
    return st.none() | st.none() | strategy


@st.composite
def scripts(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    inners = st.builds(
        Inner,
        st.sampled_from(DATA),
        st.integers(0, 4),
        maybe(st.integers(1, 3)),
        st.booleans(),
        maybe(st.integers(1, 5)),
    )
    outers = st.builds(
        Outer,
        st.sampled_from(["epochs", "epochs", "range"]),
        st.sampled_from([2, 1, 3, 0]),
        st.lists(inners, min_size=one_of(1, 1, 1, 0), max_size=2).map(tuple),
        maybe(st.integers(0, 2)),
    )
    evaluates = one_of(None, "step", "epoch", "between")
    arguments = {
        "save_strategy": one_of("steps", "steps", "epoch", "no", "best"),
        "save_steps": one_of(1, 2, 3, 500),
        "save_total_limit": one_of(None, 1, 2),
        "save_async": one_of(False, True),
        "logging_strategy": one_of("steps", "epoch"),
        "logging_steps": one_of(1, 2, 3),
        "max_steps": one_of(-1, -1, -1, 3, 6),
    }
    if evaluates and arguments["save_strategy"] != "no":
        arguments["load_best_model_at_end"] = one_of(False, True)
    pokes = st.tuples(
        st.sampled_from(["on_step_end", "on_epoch_end", "on_epoch_begin", "on_save", "on_log"]),
        st.integers(0, 6),
        st.sampled_from(["should_epoch_stop", "should_training_stop", "should_save", "should_log"]),
    )
    return Script(
        tuple(draw(st.lists(outers, min_size=1, max_size=3))),
        tuple(arguments.items()),
        evaluates,
        evaluates and one_of(None, 1, 2),
        draw(maybe(pokes)),
        draw(maybe(st.integers(0, 6))),
    )


class Noisy:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + np.random.random()


class Counter(orchestra.TrainerCallback, orchestra.ExportableState):
    def __init__(self):
        self.calls = 0

    def count(self, args, state, control, **keywords):
        self.calls += 1

    on_train_begin = on_epoch_begin = on_step_end = on_log = on_evaluate = on_epoch_end = count

    def state(self):
        return {"args": {}, "attributes": {"calls": self.calls}}


def shifted(x, *, rng, shift=0):
    return x + rng.random() + shift


def build(inner, knob, rng):
    size = inner.size
    match inner.data:
        case "list":
            return list(range(size))
        case "drawn list":
            return list(np.random.random(size) + rng.random(size))
        case "generator":
            return (index + random.random() for index in range(size))
        case "pipeline" | "knob":
            rows = ds.NumpySlicesDataset(np.arange(2.0 * size or 1), shuffle=True)
            return rows.map(shifted, knobs=[knob] * (inner.data == "knob")).batch(2)
        case "loader":
            from torch.utils.data import DataLoader

            return DataLoader(Noisy(2 * size), 2, shuffle=size > 0)
    return None


def total_of(item):
    if isinstance(item, list | tuple):
        return sum(map(total_of, item))
    return float(np.sum(np.asarray(item)))


def play(script, folder, listener=None, **changes):
    """Run the script from its top. Return all that it ends with, and how many steps it took."""
    orchestra.set_seed(3)
    weights, stats, recent = np.zeros(2), {"calls": 0}, deque(maxlen=40)
    rng, knob, counter = np.random.default_rng(5), ds.Knob("shift", 0.0, lag=1), Counter()
    parts = {"weights": weights, "stats": stats, "recent": recent, "rng": rng, "knob": knob}
    callbacks = [counter]
    callbacks += [orchestra.EarlyStoppingCallback(script.patience)] if script.patience else []
    callbacks += [Poke(*script.poke)] if script.poke else []
    arguments = {**dict(script.arguments), "disable_tqdm": True, **changes}
    run = orchestra.LiveRun(folder, parts, callbacks=callbacks, **arguments)
    if listener:
        run.bus.subscribe(orchestra.Event, listener)
    taken = []

    def work(value=0.0):
        """Change every part, and return a draw that is in none."""
        drawn = np.random.random() + random.random() + rng.random()
        weights[:] = np.sin(3 * weights + [drawn, value])
        stats["calls"] += 1
        recent.append(Seen(stats["calls"], weights.copy()))
        return drawn

    def between(value=0.0):
        drawn = work(value)
        if drawn > 2:
            knob.set(drawn)
        if script.evaluates == "between":
            run.log_evaluation(loss=weights[1])
        return drawn

    def run_inner(inner, data, local):
        for item in run.steps(inner.size) if data is None else run.batches(data, inner.group):
            taken.append(step := run.state.global_step)
            work(total_of(item) + local)
            if step % 2:
                knob.set(float(weights[0]))
            run.log(loss=weights[0], other=weights[1])
            if script.evaluates == "step" and step % 2:
                run.log_evaluation(loss=weights[1])
            if step == script.stops_at:
                run.control.should_training_stop = True
            if inner.breaks_every and (step + 1) % inner.breaks_every == 0:
                break

    with run:
        at_start = between()
        for outer in script.outers:
            before = work()
            built = [build(inner, knob, rng) for inner in outer.inners]
            for epoch in (run.epochs if outer.kind == "epochs" else range)(outer.count):
                local = at_start + before + between(epoch)
                for inner, data in zip(outer.inners, built, strict=True):
                    if inner.is_rebuilt or inner.data == "generator":
                        data = build(inner, knob, rng)  # noqa: PLW2901
                    run_inner(inner, data, local)
                    local += between()
                run.log(of_epoch=weights[0])
                if script.evaluates == "epoch":
                    run.log_evaluation(loss=weights[1])
                if epoch == outer.breaks_in:
                    break
        between()
        run.log(at_end=weights[0])
    return {
        "weights": weights.tolist(),
        "stats": stats,
        "recent": [(type(each), each.step, each.value.tolist()) for each in recent],
        "draws": [rng.random(), np.random.random(), random.random()],
        "knob": knob.value,
        "calls": counter.calls,
    }, len(taken)

"""Three kinds of source, every kind of draw, a knob, a user's event and exported state."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, numpy_model, table


@orchestra.event("formats.batch_seen", version=2)
class BatchSeen:
    ids: list
    draws: list
    awkward: dict


class Witness(orchestra.TrainerCallback, orchestra.ExportableState):
    """Puts each batch in the history, and exports a value of each type."""

    def __init__(self):
        self.counts = np.zeros(600, np.int64)  # over 4 KiB
        self.recent = deque(maxlen=2)
        self.tally = Counter()
        self.made_once = None

    def on_step_end(self, args, state, control, batch, **kwargs):
        ids = batch["id"].tolist()
        self.counts[batch["id"] % 600] += 1
        self.recent.append(tuple(ids))
        self.tally.update(each % 2 for each in ids)
        if state.global_step == 1:
            named = OrderedDict(b=b"\x00\xff", a=Path("a/b"))
            self.made_once = {1: named, 2: np.int16(7), 3: np.eye(2, dtype="u1"), 4: float("nan")}
        awkward = {"$float": [float("nan"), float("inf"), -float("inf"), "é"]}
        self.bus.publish(BatchSeen(ids, batch["draws"].tolist(), awkward))
        if state.global_step % 4 == 0:  # so that a new value is pending in each checkpoint
            self.knob.set(state.global_step)

    def state(self):
        names = ("counts", "recent", "tally", "made_once")
        return {"attributes": {name: getattr(self, name) for name in names}}


def stream():
    for _ in range(1000):
        yield {"id": 10_000 + int(random.random() * 1000)}


def refuse_some(number):
    if number % 4 == 0:
        raise ValueError("a bad row")
    return number


def expand(number, *, rng, level):
    draws = [int(each * 1e6) for each in (rng.random(), random.random(), np.random.random())]
    x = np.array([number % 7, draws[0] % 5]) / 4
    return number, x, x[0] - 2 * x[1], np.array([*draws, level])


def pipeline(knob):
    for file in range(2):
        lines = (f'{{"id": {20_000 + 100 * file + line}}}\n' for line in range(12))
        Path(f"part-{file}.jsonl").write_text("".join(lines))
    indexed = ds.NumpySlicesDataset({"id": np.arange(5000)}).map(refuse_some, on_error="skip")
    others = [ds.GeneratorDataset(stream), ds.JSONLinesDataset("part-*.jsonl", shuffle=True)]
    columns = ["id", "x", "labels", "draws"]
    rows = indexed.mix(others, [2, 1, 1]).map(expand, output_columns=columns, knobs=[knob])
    # The map's 65th row, which starts a block of global draws, comes after the last checkpoint.
    return rows.shuffle(6).batch(6)


def train(*callbacks):
    witness, model = Witness(), numpy_model()
    witness.knob = ds.Knob("level", 0, lag=1)
    scores = {4: 0.9, 8: 0.5, 12: 0.7, 16: 0.1}
    trainer = orchestra.Trainer(
        model,
        arguments(
            max_steps=20,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=4,
            load_best_model_at_end=True,
            remove_unused_columns=False,
            metric_for_best_model="score",
        ),
        train_dataset=pipeline(witness.knob),
        eval_dataset=ds.NumpySlicesDataset(table(4), shuffle=False),
        compute_metrics=lambda _: {"score": scores[trainer.state.global_step]},
        callbacks=[witness, orchestra.EarlyStoppingCallback(2), *callbacks],
    )
    witness.bus = trainer.bus
    trainer.train(resume_from_checkpoint="auto")
    return model.params

"""What the jobs on shuffled files share: rows of text, which decides the loss."""

from pathlib import Path

import numpy as np

import orchestra
from tests.formats.jobs.parts import arguments, numpy_model


@orchestra.event("formats.texts_seen")
class TextsSeen:
    texts: list


class Witness(orchestra.TrainerCallback):
    """Puts each batch's text in the history, where it is compared exactly, as no loss is."""

    def on_step_end(self, args, state, control, batch, **kwargs):
        self.bus.publish(TextsSeen(batch["text"].tolist()))


def written(files):
    """Return a glob for the files, whose bytes `files()` gives by name.

    A frozen folder brings its own. A resume checks their sizes, which for gzip and Parquet depend
    on the library's version.
    """
    if not (folder := Path("data")).exists():
        folder.mkdir()
        for name, data in files().items():
            (folder / name).write_bytes(data)
    return "data/*"


def csv(texts, encoding, *, delimiter=",", newline="\n", mark=""):
    rows = [("text", "größe"), *((text, len(text)) for text in texts)]
    lines = (f"{text}{delimiter}{size}{newline}" for text, size in rows)
    return (mark + "".join(lines)).encode(encoding, "surrogateescape")


def features(text, size=1):
    points = [ord(each) for each in str(text)]
    x = np.array([sum(points) % 11, sum(each for each in points if each > 127) % 13]) / 8
    return text, x, x[0] - 2 * x[1] + size / 10


def train_on(rows, callbacks, columns=("text", "größe")):
    """With 17 to 20 rows, an epoch has 5 steps, and the run ends inside the third."""
    witness, model = Witness(), numpy_model()
    rows = rows.project(list(columns)).map(features, list(columns), ["text", "x", "labels"])
    trainer = orchestra.Trainer(
        model,
        arguments(max_steps=12, save_steps=1, save_total_limit=1, remove_unused_columns=False),
        train_dataset=rows.batch(4),
        callbacks=[witness, *callbacks],
    )
    witness.bus = trainer.bus
    trainer.train(resume_from_checkpoint="auto")
    return model.params

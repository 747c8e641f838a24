"""A small run with every kind of file, and every way of reading it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner

import orchestra
import orchestra.dataset as ds
from orchestra import EarlyStoppingCallback, Run
from orchestra.cli._main import main
from orchestra.errors import OrchestraError
from orchestra.report import _page
from tests.support.toys import make_trainer, on

NEWEST = "checkpoint-6"
REFUSED = "refused with one of Orchestra's errors"


class Averager(orchestra.TrainerCallback, orchestra.ExportableState):
    """Its array is too large for the journal, so it gets files of its own."""

    def __init__(self):
        self.mean = np.zeros(600)

    def on_step_end(self, args, state, control, **kwargs):
        self.mean += state.global_step

    def state(self):
        return {"args": {}, "attributes": {"mean": self.mean}}


class Listener(orchestra.hapi.RunCallback):
    """Makes the checkpoints keep a run context."""


def torch_model():
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x.float()).squeeze(1) - labels).square().mean()}

        def get_extra_state(self):
            return {"scale": torch.ones(8)}

        def set_extra_state(self, state):
            pass

    torch.manual_seed(0)
    return Net(2, 1)


def trainer_of(folder, backend="numpy", callbacks=()):
    Path("rows.txt").write_text("".join(f"{number}\n" for number in range(8)))
    data = ds.TextFileDataset("rows.txt", shuffle=False).map(
        lambda text: (np.array([float(text) / 8, 1.0]), float(text)),
        output_columns=["x", "labels"],
    )
    model = {"model": torch_model()} if backend == "torch" else {}
    trainer = make_trainer(
        folder,
        callbacks=[Averager(), Listener(), *callbacks],
        trainer={"train_dataset": data, **model},
        **dict.fromkeys(("logging_steps", "eval_steps", "save_steps"), 3),
        max_steps=6,
        eval_strategy="steps",
        metric_for_best_model="loss",
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    return trainer


def make_run(backend):
    """Leave in `run` an attempt that is killed after step 5, and one that finishes."""

    def copy_as_a_kill_leaves_it(state, control, **_):
        if state.global_step == 5:
            shutil.copytree("unbroken", "run")

    trainer_of("unbroken", backend, [on("on_step_end", copy_as_a_kill_leaves_it)]).train()
    trainer_of("run", backend).train("auto")


def resumed(backend="numpy"):
    """Resume `run`, and return all that it has learnt."""
    trainer = trainer_of("run", backend)
    trainer.train("auto")
    weights = trainer.model.state_dict() if backend == "torch" else trainer.model.params
    mean = trainer.callback_handler.callbacks[1].mean
    return [array.tolist() for array in (mean, *weights.values()) if hasattr(array, "tolist")]


def _forked():
    shutil.rmtree("fork", ignore_errors=True)
    return list(Run("run").fork(6, "fork").events())


def _command(*arguments):
    def run():
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return REFUSED if "Error: " in result.stderr else result.stdout

    return run


def _show():
    """An abandoned tail's steps are counted from whatever is left of it."""
    if _command("show", "run")() == REFUSED:
        return REFUSED
    shown = json.loads(_command("show", "run", "--json")())
    return {**shown, "attempts": shown["attempts"][-1], "checkpoints": None}


def _report():
    with mock.patch.object(_page, "_library", str):  # 5 MB of Plotly
        if _command("report", "run", "-o", "page.html")() == REFUSED:
            return REFUSED
    page = Path("page.html").read_text()
    [run] = json.JSONDecoder().raw_decode(page, page.index('{"version"'))[0]["runs"]
    return run["status"], run["loss"], run["curves"]


METHODS = {
    "events": lambda: list(Run("run").events()),
    "abandoned_events": lambda: list(Run("run").abandoned_events()),
    "state": lambda: (Run("run").state(), Run("run").state(2)),
    "rows": lambda: [(row, row.file) for step in (5, 2) for row in Run("run").rows(step)],
    "steps_with": lambda: Run("run").steps_with(3, file="rows.txt"),
    "replay": lambda: Run("run").replay([orchestra.TrainerCallback()]),
    "fork": _forked,
}
COMMANDS = {
    "show": _show,
    "report": _report,
    "events": _command("events", "run"),
    "abandoned": _command("events", "run", "--abandoned", "--follow", "--json"),
    "rows": _command("rows", "run", "--worst", "2"),
    "diff": _command("diff", "run", "run"),
    "replay": _command("replay", "run", "--callback", EarlyStoppingCallback.__name__),
    "export": _command("export", "run", "--to", "csv"),
}
READERS = {**METHODS, **{f"orchestra {name}": command for name, command in COMMANDS.items()}}


def answer_of(reader):
    try:
        return reader()
    except OrchestraError:
        return REFUSED

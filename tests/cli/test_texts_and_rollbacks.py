"""A run's text stays text wherever it is sent, and a row is traced to undone steps."""

import csv
import json
import os
import pty
import tty
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra import LossGuardCallback
from tests.cli.commands import as_json, cli
from tests.support.toys import make_trainer, on, rows

CODES = "\x1b]0;title\x07\x9b2J\x7f\u202e\r\né"


@pytest.fixture
def logged():
    def log(state, control, **_):
        trainer.log({CODES: CODES, "formula": "=1+1"})

    trainer = make_trainer(callbacks=[on("on_step_end", log)], max_steps=1, save_strategy="no")
    trainer.train()


@pytest.mark.parametrize("to", ["csv", "jsonl"])
def test_an_export_to_a_terminal_has_nothing_that_it_would_obey(to, logged):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    cli("export", "run", "--to", to, "-o", os.ttyname(terminal))
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)

    assert shown.decode().replace("\n", "").isprintable()
    assert shown.count(b"]0;title") == 2


def test_a_file_and_a_pipe_get_the_text_as_it_was_logged(logged):
    for to in ("csv", "jsonl"):
        cli("export", "run", "--to", to, "-o", to)
        assert cli("export", "run", "--to", to).stdout_bytes == Path(to).read_bytes()

    with open("csv", newline="", encoding="utf-8") as file:
        [row] = csv.DictReader(file)
    assert (row[f"train/{CODES}"], row["train/formula"]) == (CODES, "'=1+1")
    assert json.loads(Path("jsonl").read_text())[f"train/{CODES}"] == CODES


def test_a_row_is_traced_to_the_steps_that_were_rolled_back():
    data = rows(8)
    data[5]["labels"] = np.nan
    pipeline = orchestra.dataset.GeneratorDataset(data, ["x", "labels"], shuffle=False)
    make_trainer(
        callbacks=[LossGuardCallback("rollback", lookback=1)],
        trainer={"train_dataset": pipeline},
        per_device_train_batch_size=1,
        max_steps=6,
        save_steps=3,
    ).train()

    found = [as_json("rows", "run", "--row", row) for row in range(2, 7)]
    assert [(each["steps"], each.get("rolled_back")) for each in found] == [
        ([3], None),
        ([4], [4]),  # undone, and taken again
        ([], [5]),  # dropped for the lookback
        ([], [6]),  # rejected
        ([5], None),
    ]
    said = [cli("rows", "run", "--row", row).stdout for row in (3, 5, 99)]
    assert said == [
        "Row 3 was in 1 step:\n  4\nIt was also in 1 step that was rolled back:\n  4\n",
        "Row 5 was in 1 step that was rolled back:\n  6\n",
        "Row 99 was in 0 steps.\n",
    ]
    assert "rolled_back" not in as_json("rows", "run", "--row", 5, "--file", "other.csv")

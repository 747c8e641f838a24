"""The command: its file, and its errors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from orchestra.cli import main
from orchestra.errors import JournalError, OrchestraError
from tests.report.parts import data_of
from tests.support.internals import as_a_long_journal
from tests.support.toys import make_trainer


@pytest.fixture(autouse=True)
def _run(_isolated):
    make_trainer(max_steps=3, logging_steps=1).train()


def invoke(*arguments):
    return CliRunner().invoke(main.get_command(None, "report"), arguments, catch_exceptions=False)


def test_it_needs_no_torch_and_shows_a_run_once():
    code = "import sys; sys.modules['torch'] = None; from orchestra.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", code, "report", "run", "run", "-o", "page.html"], check=True
    )
    assert [run["name"] for run in data_of("page.html")] == ["run"]
    assert sorted(os.listdir()) == ["page.html", "run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing"], "missing is not a run folder"),
        (["run", "-o", "run"], "it is not a file"),
        (["run", "-o", "missing/page.html"], "there is no folder missing"),
    ],
)
def test_a_wrong_path_is_named(arguments, message):
    with pytest.raises((OrchestraError, ValueError), match=message):
        invoke(*arguments)
    assert os.listdir() == ["run"]


@pytest.mark.parametrize("text", [b'"order"', b'"source"'])
def test_damage_is_found_also_in_a_journal_too_long_to_check_at_once(text):
    [segment] = Path("run/journal").glob("*.jsonl")
    segment.write_bytes(segment.read_bytes().replace(text, text.upper(), 1))
    with as_a_long_journal(), pytest.raises(JournalError, match=r"line \d+"):
        invoke("run")


def test_a_failed_write_leaves_the_old_page(monkeypatch):
    def fail(path):
        raise OSError(28, "No space left on device")

    Path("report.html").write_text("old")
    monkeypatch.setattr("orchestra.disk.durable.sync", fail)
    with pytest.raises(OSError, match=r"Cannot write report\.html: No space"):
        invoke("run")
    assert Path("report.html").read_text() == "old"
    assert sorted(os.listdir()) == ["report.html", "run"]


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(OrchestraError, match=r"\.\[report\]"):
        invoke("run")

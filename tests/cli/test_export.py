import os
from pathlib import Path

import pytest

from tests.cli import jobs
from tests.cli.commands import as_json, cli, contents, error_of, strict


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    read = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def test_exports_equal_what_the_trackers_wrote_and_leave_the_run_alone():
    jobs.train("run", report_to=["csv", "tensorboard"])
    before = contents("run")
    assert cli("export", "run", "--to", "csv").stdout_bytes == Path("run/metrics.csv").read_bytes()
    assert as_json("export", "run", "--to", "csv", "-o", "out/a.csv")["steps"] == 6
    assert Path("out/a.csv").read_bytes() == Path("run/metrics.csv").read_bytes()
    for _ in range(2):
        cli("export", "run", "--to", "tensorboard", "-o", "board")
    assert scalars("board") == scalars("run/runs") != {}

    Path("link.csv").symlink_to("run/metrics.csv")
    for target in ("run/metrics.csv", "link.csv", "run/journal/000002.jsonl", "run"):
        assert "Choose a new path" in error_of("export", "run", "--to", "csv", "-o", target)
    assert "belongs to" in error_of("export", "run", "--to", "tensorboard", "-o", "run/runs")
    assert contents("run") == before


def test_json_lines_have_a_line_for_each_logged_step(resumed):
    printed = cli("export", resumed, "--to", "jsonl").stdout
    rows = list(map(strict, printed.splitlines()))
    assert {row["step"]: row["eval/score"] for row in rows} == jobs.EVAL_SCORES
    cli("export", resumed, "--to", "jsonl", "-o", resumed / "new.jsonl")
    assert (resumed / "new.jsonl").read_text() == printed


def test_a_pipe_is_written_to_and_not_replaced(finished):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        cli("export", finished, "--to", "csv", "-o", "pipe")
        assert pipe.read().startswith(b"step,")


@pytest.mark.parametrize("options", ["--to tensorboard", "--to csv --json", "--to xml", ""])
def test_wrong_options_are_usage_errors(finished, options):
    cli("export", finished, *options.split(), code=2)

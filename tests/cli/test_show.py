from pathlib import Path

from tests.cli.commands import as_json, cli, damage, live, segment


def test_it_tells_progress_metrics_checkpoints_and_what_each_attempt_lost(resumed):
    text = cli("show", resumed).stdout
    for part in ("finished", "step 30 of 30", "score=0.8 at", "checkpoint-30", "data wait"):
        assert part in text
    assert [line.split()[-3:] for line in text.splitlines()[-2:]] == [
        ["1-17", "7", "dead"],
        ["11-30", "0", "finished"],
    ]
    assert max(map(len, text.splitlines())) <= 100


def test_a_run_is_running_until_it_is_killed():
    with live("run", 12):
        assert as_json("show", "run")["status"] == "running"
    assert as_json("show", "run")["status"] == "dead"


def test_a_crash_is_shown_with_its_error(crashed):
    assert "out of luck" in cli("show", crashed).stdout


def test_a_damaged_run_is_one_row_among_the_others(crashed, finished, killed):
    damage(segment(finished), 1)
    Path("runs/notes.txt").touch()
    rows = [line.split()[:2] for line in cli("show", "runs", code=1).stdout.splitlines()[1:]]
    assert rows == [["crashed", "failed"], ["finished", "damaged"], ["killed", "dead"]]
    assert [run["status"] for run in as_json("show", ".", code=1)] == ["failed", "damaged", "dead"]

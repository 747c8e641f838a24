"""Files with right checksums and senseless contents get Orchestra's own errors."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra import Run
from orchestra.checkpoint import Checkpoint
from orchestra.errors import DamagedCheckpointError, JournalError, NewerFormatError
from orchestra.journal import _history
from tests.damage.forging import DEEP, changed, changes, forge_file, forge_line, setting
from tests.damage.runs import METHODS, NEWEST, READERS, answer_of, resumed

CHECKPOINT = Path("run", NEWEST)


def lines_by_kind():
    """Drawn by kind, so that the rare lines get as many changes as the steps."""
    found = {}
    for path in sorted(Path("run/journal").glob("*.jsonl")):
        for number, line in enumerate(path.read_bytes().splitlines()):
            found.setdefault(json.loads(line)["kind"], []).append((path, number))
    return found


def forge_any_line(data):
    lines = lines_by_kind()
    kind = data.draw(st.sampled_from(sorted(lines)))
    forge_line(
        *data.draw(st.sampled_from(lines[kind])), partial(changed, change=data.draw(changes))
    )


def forge_any_file(data):
    path = data.draw(st.sampled_from(sorted(CHECKPOINT.iterdir())))
    forge_file(path, partial(changed, change=data.draw(changes)))


def read_in_every_way(readers):
    for reader in readers.values():
        try:
            answer_of(reader)
        except ValueError as error:
            if not str(error).startswith(("There is no state", "There are no rows")):
                raise


@given(data=st.data(), is_skimmed=st.booleans())
def test_any_change_to_a_line_gives_an_answer_or_an_error_of_orchestras(
    fresh_run, data, is_skimmed
):
    fresh_run()
    forge_any_line(data)

    with mock.patch.object(_history, "_CHECKED_WHOLE_BYTES", 0 if is_skimmed else 1 << 20):
        read_in_every_way(READERS)
    answer_of(lambda: Run("run").verify())
    answer_of(resumed)


@settings(max_examples=2 * settings.default.max_examples)
@given(data=st.data(), backend=st.sampled_from(["numpy", "torch"]))
def test_any_change_to_a_checkpoint_is_read_or_called_damage(fresh_run, data, backend):
    fresh_run(backend)
    forge_any_file(data)

    with suppress(DamagedCheckpointError, NewerFormatError):
        Run("run").verify()
        saved = Checkpoint(CHECKPOINT).verify()
        with saved.arrays("model") as weights:
            dict(weights)
        for part in ("optimizer", "random", "callbacks", "run_context"):
            saved.read(part)
    answer_of(METHODS["fork"])


SENSELESS_LINES = {
    "a loss in words": ("journal.step", setting("data", "loss", to="low")),
    "a batch without its letter": ("journal.step", setting("data", "order", to="sgoe")),
    "a version that takes for ever to upcast": ("train.logged", setting("version", to=-(10**18))),
    "nesting": ("train.logged", setting("data", "logs", "loss", to=DEEP)),
    "a later segment": ("journal.segment", setting("data", "follows", 0, 0, to=10**8)),
    "a path as the run's id": ("journal.segment", setting("data", "run", to="../outside")),
    "a path as a save": ("run.checkpoint_committed", setting("data", "name", to="../outside")),
    "a path as the best": ("train.save_began", setting("data", "best_checkpoint", to="/outside")),
    "no stride": ("run.sources_described", setting("data", "sources", 0, "stride", to=0)),
}


@pytest.mark.parametrize(("kind", "edit"), SENSELESS_LINES.values(), ids=SENSELESS_LINES)
def test_a_senseless_line_is_named(kind, edit, fresh_run):
    fresh_run()
    path, number = lines_by_kind()[kind][-1]
    forge_line(path, number, edit)

    assert f"{path}, line {number + 1}:" in Run("run").verify()[0]


UNTRACEABLE = {
    "a trillion rows": ("journal.step", setting("data", "batches", 0, 1, to=10**12)),
    "names from outside": (
        "run.sources_described",
        setting("data", "sources", 0, "names", to="/../../../outside"),
    ),
    "places beyond a permutation": (
        "run.sources_described",
        setting("data", "sources", 0, "subsets", to=[[5000, 1 << 40, 1 << 41, 1]]),
    ),
}


@pytest.mark.parametrize(("kind", "edit"), UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_rows_are_not_traced_by_senseless_numbers_or_names(kind, edit, fresh_run):
    fresh_run()
    forge_line(*lines_by_kind()[kind][-1], edit)

    for trace in (lambda: Run("run").rows(6), lambda: Run("run").steps_with(3, file="rows.txt")):
        with pytest.raises(JournalError):
            trace()


@pytest.mark.parametrize("name", ["../checkpoint-3/resume.json", "{run}/checkpoint-3/resume.json"])
def test_a_manifest_cannot_list_a_file_outside_its_folder(name, fresh_run):
    run = fresh_run()
    entry = Checkpoint(run / "checkpoint-3").manifest.files["resume.json"]
    name = name.format(run=run.absolute())
    forge_file(CHECKPOINT / "manifest.json", setting("files", name, to=entry))

    with pytest.raises(DamagedCheckpointError, match="malformed"):
        Checkpoint(CHECKPOINT).verify()


def test_a_fork_does_not_fetch_a_best_model_from_outside(fresh_run):
    shutil.copytree(fresh_run() / "checkpoint-3", "checkpoint-3")
    edit = setting("fold", "state", "best_model_checkpoint", to="../checkpoint-3")
    forge_file(CHECKPOINT / "resume.json", edit)

    Run("run").fork(6, "fork")

    assert [path.name for path in Path("fork").glob("checkpoint-*")] == [NEWEST]


def test_an_array_is_not_allocated_by_its_stored_shape(fresh_run):
    fresh_run()
    array = {"$array": {"dtype": "torch.float32", "shape": [1 << 30], "data": ""}}
    forge_file(CHECKPOINT / "optimizer.json", setting("model", to=array))

    with pytest.raises(DamagedCheckpointError, match="0 bytes are no array of shape"):
        Checkpoint(CHECKPOINT).read("optimizer")


def test_a_resume_falls_back_from_a_senseless_record(fresh_run, warnings_logged):
    fresh_run()
    learnt = resumed()
    fresh_run()
    forge_file(CHECKPOINT / "resume.json", setting("journal", "spans", 0, 0, to=10**300))

    assert resumed() == learnt
    assert "resume.json cannot be read" in warnings_logged()[0]

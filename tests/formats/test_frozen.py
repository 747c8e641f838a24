"""This release opens and resumes what each format's first release wrote. See docs/format.md."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from orchestra import Run
from tests.formats import observing, reader, write
from tests.formats.jobs import iterators

HERE = Path(__file__).parent
FORMATS = sorted(HERE.glob("v[0-9]*"))
FOLDERS = sorted(path.parent for path in HERE.glob("v[0-9]*/*/run"))
TIMINGS = ("_runtime", "_samples_per_second", "_steps_per_second")
# One process stands in for several ranks by accumulating, which only these events show.
ACCUMULATION = ("train.arguments_changed", "train.substep_ended")

each_format = pytest.mark.parametrize("frozen", FORMATS, ids=lambda path: path.name)
each_folder = pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda path: f"{path.parent.name}-{path.name}"
)


def load(path):
    return json.loads(path.read_text())


def assert_same(found, stored, where="", *, recomputed=False):
    """Floats that are *recomputed* may round differently, and timings are then ignored.

    An event or the state may have gained fields.
    """
    if isinstance(stored, dict) and isinstance(found, dict):
        may_grow = "kind" in stored or where == "/state"
        assert found.keys() >= stored.keys() if may_grow else found.keys() == stored.keys(), where
        for key, value in stored.items():
            if not (recomputed and key.endswith(TIMINGS)):
                assert_same(found[key], value, f"{where}/{key}", recomputed=recomputed)
    elif isinstance(stored, list) and isinstance(found, list):
        for index, pair in enumerate(zip(found, stored, strict=False)):
            assert_same(*pair, f"{where}/{index}", recomputed=recomputed)
        assert len(found) == len(stored), where
    elif isinstance(stored, float) and isinstance(found, float):
        slack = {"rel_tol": 1e-4, "abs_tol": 1e-5} if recomputed else {"rel_tol": 0}
        both_nan = math.isnan(found) and math.isnan(stored)
        assert both_nan or math.isclose(found, stored, **slack), where
    else:
        assert (type(found), found) == (type(stored), stored), where


def test_what_this_release_writes_is_frozen():
    frozen = [load(each / "versions.json")["formats"] for each in FORMATS]
    assert observing.formats() in frozen, "Freeze the new format, as docs/format.md says."


@each_format
def test_the_frozen_files_have_not_changed(frozen):
    for listed in [frozen / observing.SUMS, *frozen.glob(f"*/{observing.SUMS}")]:
        assert observing.sums(listed.parent).splitlines() == listed.read_text().splitlines()


def test_every_job_has_a_folder():
    assert write.STOPS.keys() - {each.name for each in HERE.glob("v[0-9]*/*")} == set()


@each_folder
def test_a_folder_verifies_and_opens_whole(folder):
    shutil.copytree(folder / "run", "run")

    assert Run("run").verify() == []
    assert_same(observing.opened("run"), load(folder / "opened.json"))
    assert observing.sums(Path("run")) == observing.sums(folder / "run")


@each_folder
def test_a_folder_resumes_to_the_unbroken_run(folder, warnings_logged):
    shutil.copytree(folder / "run", "run")
    if (folder / "data").exists():
        shutil.copytree(folder / "data", "data")
    unbroken = load(folder / "unbroken.json")
    job, ranks = unbroken.pop("job"), unbroken.pop("ranks")
    newest = max(Path("run").glob("*-[0-9]*"), key=lambda p: int(p.name.partition("-")[2]))
    earlier = len(list(Run("run").events("run.attempt_started")))

    resumed = observing.finished("run", observing.train(job))

    # A fresh start would end the same, without having read the checkpoint.
    assert list(Run("run").events("run.attempt_started"))[earlier].resumed_from == newest.name
    assert not [text for text in warnings_logged() if "damaged" in text]
    for each in (resumed, unbroken) if ranks > 1 else ():
        each["events"] = [event for event in each["events"] if event["kind"] not in ACCUMULATION]
    assert_same(resumed, unbroken, recomputed=True)
    assert Run("run").verify() == []


@pytest.mark.parametrize(
    "states", sorted(HERE.glob("v[0-9]*/iterators.json")), ids=lambda path: path.parent.name
)
def test_iterators_go_on_from_their_states(states):
    stored, found = load(states), {}

    for name, each in stored.items():
        with iterators.iterator(name) as rows:
            rows.load_state_dict(each["state"])
            found[name] = iterators.rest_of(rows)

    assert found == {name: each["rest"] for name, each in stored.items()}


@each_format
def test_every_stored_event_still_fits_its_class(frozen):
    """This covers the events that are in none of the folders."""
    classes = observing.event_classes()
    for kind, stored in load(frozen / "versions.json")["events"].items():
        assert classes[kind].version >= stored["version"], kind
        if classes[kind].version == stored["version"]:
            fields = attrs.fields(classes[kind])
            required = {each.name for each in fields if each.default is attrs.NOTHING}
            assert required <= set(stored["fields"]) <= {each.name for each in fields}, kind


@each_folder
def test_the_page_is_enough_to_check_a_folder_and_find_its_rows(folder):
    assert reader.rows_by_step(folder / "run") == load(folder / "opened.json")["rows"]
    for manifest in folder.glob("run/*/manifest.json"):
        reader.check_manifest(manifest.parent)


def test_the_page_names_every_event_and_key():
    records = [load(path) for path in HERE.glob("v[0-9]*/*/run/*/resume.json")]
    states = [record.get("data", ()) for record in records]
    names = {key for each in (*records, *states) for key in each}
    for kind, cls in observing.event_classes().items():
        names |= {kind.partition(".")[2], cls.__name__}

    assert sorted(name for name in names if f"`{name}`" not in reader.PAGE) == []


def test_a_frozen_format_is_not_written_again():
    command = [sys.executable, "-m", "tests.formats.write", "v1"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, check=False)

    assert done.returncode == 2
    assert "v1 is frozen" in done.stderr


@pytest.fixture
def lacking(tmp_path, monkeypatch):
    """A folder of the current format, where `write` looks for it, that lacks one of two jobs."""
    monkeypatch.setattr(write, "HERE", tmp_path)
    monkeypatch.setattr(write, "SCRATCH", tmp_path / "scratch")
    monkeypatch.setattr(write, "STOPS", {job: write.STOPS[job] for job in ("mixed", "json_lines")})
    monkeypatch.setattr(write, "refuse_own_paths", lambda draft: None)
    (folder := tmp_path / "v9").mkdir()
    (folder / "mixed").mkdir()
    (folder / "versions.json").write_text(json.dumps({"formats": observing.formats()}))
    return folder


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        write.main(arguments)
    return capsys.readouterr().err


def test_only_a_missing_folder_is_added(lacking, capsys):
    before = observing.sums(lacking)
    assert "v9 is frozen" in refusal(capsys, "v9")

    write.main(["v9", "--add"])

    assert Run(lacking / "json_lines/run").verify() == []
    assert observing.sums(lacking) == before
    assert "v9 is frozen" in refusal(capsys, "v9", "--add")


def test_no_folder_is_added_to_another_format(lacking, capsys):
    (lacking / "versions.json").write_text(json.dumps({"formats": {"journal": 0}}))

    assert "not of the format that this version writes" in refusal(capsys, "v9", "--add")


@pytest.mark.parametrize("job", ["mixed", "parquet", "csv_utf8"])
def test_a_run_of_format_1_keeps_its_orders_when_it_is_redone_from_step_0(job):
    folder = HERE / "v1" / job
    if (folder / "data").exists():
        shutil.copytree(folder / "data", "data")
    Run(folder / "run").fork(1, "run")

    forked = observing.finished("run", observing.train(job))

    assert_same(forked["weights"], load(folder / "unbroken.json")["weights"], recomputed=True)

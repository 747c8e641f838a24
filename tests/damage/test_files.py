"""Whatever happens to a file of a run is noticed, and nobody is given a wrong answer."""

import os
import shutil
from pathlib import Path

import pytest

from orchestra import Run
from orchestra.errors import DamagedCheckpointError, JournalError
from orchestra.journal import _endings, _history
from tests.cli.commands import cli
from tests.damage.runs import NEWEST, READERS, REFUSED, answer_of, resumed
from tests.support.toys import Crash, CrashAt, make_trainer, saves

FIRST, LAST = Path("run/journal/000001.jsonl"), Path("run/journal/000002.jsonl")
ENDINGS = Path("run/journal/endings.json")


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def flipped(place, bits=1):
    def flip(data):
        data = bytearray(data)
        data[place(data)] ^= bits
        return data

    return rewritten(flip)


def replaced(make):
    def replace(path):
        make(path, path.replace("outside").absolute())

    return replace


def swapped(path):
    other = max(each for each in path.parent.glob("[!e]*") if each != path)
    path.rename("aside"), other.rename(path), Path("aside").rename(other)


def without_last_line(data):
    return data[: data.rfind(b"\n", 0, -1) + 1]


DAMAGE = {
    "flipped": flipped(lambda data: len(data) // 2),
    "last byte flipped": flipped(lambda data: -1),
    "cut in half": rewritten(lambda data: data[: len(data) // 2]),
    "emptied": rewritten(lambda data: b""),
    "extended": rewritten(lambda data: data + b"{"),
    "deleted": Path.unlink,
    "swapped": swapped,
    "a folder": replaced(lambda path, _: path.mkdir()),
    "a pipe": replaced(lambda path, _: os.mkfifo(path)),
    "a link": replaced(Path.symlink_to),
    "a sparse terabyte": lambda path: os.truncate(path, 1 << 40),
}
LINE_DAMAGE = {
    **DAMAGE,
    "last bytes zeroed": rewritten(lambda data: data[:-9] + bytes(9)),
    "last line lost": rewritten(without_last_line),
}


def answers():
    return {name: answer_of(reader) for name, reader in READERS.items()}


@pytest.mark.parametrize("damage", LINE_DAMAGE.values(), ids=LINE_DAMAGE)
def test_damage_to_a_file_of_the_journal_is_named_and_misleads_no_reader(damage, fresh_run):
    files = sorted((fresh_run() / "journal").iterdir())
    right, learnt = answers(), resumed()
    assert [path.name[:5] for path in files] == ["00000", "00000", "endin", "names"]
    assert REFUSED not in right.values()

    for path in files:
        if (path, damage) == (ENDINGS, Path.unlink):
            continue  # a kill can come before it is written
        fresh_run()
        damage(path)

        assert path.name in " ".join(Run("run").verify())
        for name, answer in answers().items():
            assert answer in (right[name], REFUSED), (path, name)
        assert resumed() == learnt
        assert Run("run").state().global_step == 6


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_damage_to_a_file_of_a_checkpoint_is_named_and_never_loaded(
    backend, damage, fresh_run, warnings_logged
):
    files = sorted((fresh_run(backend) / NEWEST).iterdir())
    learnt = resumed(backend)
    assert {"callbacks.safetensors", "run_context.json"} < {path.name for path in files}
    if backend == "torch":  # the others are alike
        files = [path for path in files if path.name.startswith("model")]
        assert len(files) == 3

    for path in files:
        fresh_run(backend)
        damage(path)

        [problem] = Run("run").verify()
        assert f"{NEWEST} is damaged" in problem
        with pytest.raises(DamagedCheckpointError):
            Run("run").fork(6, "fork")
    assert resumed(backend) == learnt
    assert "Falling back to checkpoint-3" in warnings_logged()[-2]


def test_a_flipped_digit_of_the_format_is_damage_and_no_reason_to_upgrade(fresh_run):
    for path in (LAST, Path("run", NEWEST, "manifest.json")):
        fresh_run()
        flipped(lambda data: data.index(b"1"), bits=2)(path)

        assert path.name in cli("verify", "run", code=1).stdout
        assert resumed()


@pytest.mark.parametrize("name", ["model_extra.json", "run_context.safetensors"])
def test_an_added_file_is_damage_only_if_a_resume_would_read_it(name, fresh_run):
    checkpoint = fresh_run() / NEWEST
    (checkpoint / "notes.json").write_text("{}")
    assert Run("run").verify() == []

    (checkpoint / name).write_text("{}")

    [problem] = Run("run").verify()
    assert f"does not list {name}" in problem


def test_a_fork_leaves_out_links_and_pipes_that_lie_in_a_checkpoint(fresh_run):
    checkpoint = fresh_run() / NEWEST
    Path("outside").write_text("not the run's")
    (checkpoint / "link").symlink_to(Path("outside").absolute())
    os.mkfifo(checkpoint / "pipe")
    (checkpoint / "notes.txt").write_text("a callback's")

    Run("run").fork(6, "fork")

    assert set(os.listdir(checkpoint)) - set(os.listdir(f"fork/{NEWEST}")) == {"link", "pipe"}


def test_checkpoints_that_have_changed_places_are_not_taken_for_each_other(fresh_run):
    run = fresh_run()
    (run / NEWEST).rename("aside"), (run / "checkpoint-3").rename(run / NEWEST)
    Path("aside").rename(run / "checkpoint-3")

    assert ["unlike its name" in problem for problem in Run("run").verify()] == [True, True]
    with pytest.raises(DamagedCheckpointError):
        resumed()


def test_a_segment_of_another_run_is_not_read_as_this_ones(fresh_run):
    fresh_run()
    make_trainer("other").train()
    shutil.copy("other/journal/000001.jsonl", FIRST)

    with pytest.raises(JournalError, match="not the segment that the later ones go on from"):
        Run("run").state()


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("name", ["last byte flipped", "emptied", "a sparse terabyte", "garbage"])
def test_what_no_kill_leaves_is_damage_in_a_dead_attempt_too(name, is_long, fresh_run, monkeypatch):
    monkeypatch.setattr(_history, "_CHECKED_WHOLE_BYTES", 0 if is_long else 1 << 20)
    fresh_run(), ENDINGS.unlink()
    {**DAMAGE, "garbage": rewritten(lambda data: data + b"garbage")}[name](LAST)

    assert LAST.name in Run("run").verify()[0]
    assert {answer_of(READERS[each]) for each in ("state", "orchestra events")} == {REFUSED}


@pytest.mark.parametrize("tail", [b"", b'{"se', b'{"seq":99,"kind":"tr\0\0\0', bytes(1 << 21)])
def test_what_a_kill_or_a_power_loss_leaves_is_no_damage(tail, fresh_run, warnings_logged):
    fresh_run(), ENDINGS.unlink()
    _endings.note(Path("run"), live=2)
    rewritten(lambda data: without_last_line(data) + tail)(LAST)

    assert (Run("run").verify(), Run("run").state().global_step) == ([], 6)
    resumed()
    _endings.note(Path("run"))
    assert (Run("run").verify(), warnings_logged()) == ([], [])


def test_a_resume_warns_of_a_finished_journal_that_has_lost_its_end(fresh_run, warnings_logged):
    fresh_run()
    rewritten(without_last_line)(LAST)
    resumed()
    assert "000002.jsonl: it does not end as its attempt left it" in warnings_logged()[0]


def test_rows_of_later_steps_are_known_in_spite_of_damage_to_an_earlier_segment(fresh_run):
    rows = Run(fresh_run()).rows(4)
    FIRST.unlink()

    assert Run("run").rows(4) == rows
    with pytest.raises(JournalError, match=FIRST.name):
        Run("run").rows(3)


class TestMissingCheckpoints:
    def test_any_that_a_crashed_run_lacks_is_named(self):
        with pytest.raises(Crash):
            make_trainer(callbacks=[CrashAt(7)], save_steps=2).train()
        shutil.rmtree("run/checkpoint-2")
        Path("run/checkpoint-2").touch()

        [problem] = Run("run").verify()
        assert "checkpoint-2 is missing" in problem

    def test_a_kill_between_a_rotation_and_its_event_is_no_loss(self):
        with pytest.raises(Crash):
            make_trainer(
                callbacks=[CrashAt(4, "on_save")], save_steps=2, save_total_limit=1
            ).train()
        ENDINGS.unlink(missing_ok=True)
        rewritten(lambda data: data[: data.index(b"run.checkpoint_deleted")])(FIRST)
        assert (saves(), Run("run").verify()) == (["checkpoint-4"], [])

        make_trainer(save_steps=2, save_total_limit=1).train("auto")

        assert Run("run").verify() == []


class TestDiffFromASnapshot:
    def test_the_steps_that_both_journals_have_are_compared(self):
        make_trainer("whole", save_steps=4).train()
        make_trainer("same", save_steps=4).train("whole/checkpoint-8")
        make_trainer("slower", save_steps=4, learning_rate=0.01).train("whole/checkpoint-8")

        assert Run("whole").diff("same").same_history
        assert Run("same").diff("whole").same_history
        assert Run("slower").diff("whole").event.step == 9

    def test_other_steps_before_the_snapshot_part_the_runs_there(self):
        make_trainer("whole", max_steps=4).train()
        make_trainer("other", max_steps=4, seed=1).train()
        make_trainer("copy", max_steps=4).train("whole/checkpoint-4")

        assert Run("copy").diff("other").event.step == 4


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_file_of_a_sharded_checkpoint_is_named(damage):
    original = Path(__file__).parents[1] / "formats/v1/sharded/run"
    names = sorted(os.listdir(original / "resume-2"))
    assert "model-00001-of-00002.safetensors" in names
    for name in names:
        shutil.rmtree("run", ignore_errors=True)
        damage(shutil.copytree(original, Path("run")) / "resume-2" / name)
        assert any("resume-2" in problem for problem in Run("run").verify()), name

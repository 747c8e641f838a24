"""The drill on real scripts, in real processes. Launches are dear, so few tests kill twice."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from orchestra import Run
from tests.cli.commands import COMMAND, cli, contents
from tests.drill.commands import SCRIPT, drill, python
from tests.support.toys import make_trainer

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_clean_script_passes_with_kills_in_steps_saves_and_evaluations(scratch):
    settings = ["dataloader_num_workers=2", "eval_strategy='epoch'", "time_limit_seconds=1e-6"]
    verdict = drill(sys.executable, SCRIPT, *settings, kills=3)

    assert (verdict["identical"], verdict["steps"]) == (True, 24)
    assert {kill["in"] for kill in verdict["kills"]} == {"step", "evaluation", "save"}
    assert [(kill["step"] - 1) // 8 for kill in verdict["kills"]] == [0, 1, 2]
    assert verdict["kills"][-1]["resumed_from"].startswith("checkpoint-")
    assert verdict["notes"] == ["The drill ignored time_limit_seconds."]
    assert os.listdir() == ["scratch"]
    assert os.listdir(scratch) == []


def test_an_unexported_counter_is_named_and_the_runs_are_kept(scratch):
    printed = cli("drill", "--kills", 1, sys.executable, SCRIPT, "counter", code=1).stdout

    assert "The runs differ at step 20, in a callback: Impatient.steps_seen.\n" in printed
    assert "ExportableState" in printed
    [kept] = scratch.iterdir()
    assert f"kept in      {kept}\n" in printed
    suggested = printed.partition("see also")[2].split()[1:]
    assert "part at step 20" in cli(*suggested, code=1).stdout
    [run] = kept.glob("killed/files/**/runs/real")
    assert len(list(Run(run).events("run.attempt_started"))) == 2
    assert len(list(Run(run).events("run.attempt_ended"))) == 1


@pytest.mark.parametrize(
    ("fault", "part", "cause"),
    [
        ("clock", "batch contents", "clock"),
        ("private-in-transform", "batch contents", "unseeded generator"),
        ("private-in-model", "weights", "unseeded generator"),
    ],
)
def test_a_planted_fault_is_named(fault, part, cause):
    found = drill(sys.executable, SCRIPT, fault, "max_steps=8", code=1)["difference"]
    assert (found["step"], found["part"], found["names"]) == (1, part, [])
    assert cause in found["cause"]


def test_nothing_real_is_touched_however_the_script_names_it(monkeypatch):
    make_trainer("runs/real", save_steps=4, report_to=["csv"]).train()
    shutil.copytree("runs/real/journal", "old/run/journal")
    Path("runs/real/notes.txt").write_text("real")
    Path("runs/real/input.txt").write_text("given")
    Path("site").mkdir()
    Path("site/wandb.py").write_text("run = None\ndef init(mode=None): assert mode == 'disabled'")
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
    command = python("""
        import glob, os, pathlib, shutil, tarfile, tempfile
        from shutil import rmtree
        import orchestra, train, wandb

        newest = max(glob.glob("runs/real/checkpoint-*"), default="auto")
        rmtree("old", ignore_errors=True)
        open("runs/real/arguments.txt", "w").close()
        wandb.init(mode="online")
        train.SETTINGS.update(report_to="['csv', 'wandb']", max_steps="8")
        trainer = train.build("runs/other")
        trainer.args.output_dir = os.path.abspath("runs/real")
        result = trainer.train(newest)
        trainer.save_model("runs/real")
        trainer.save_model("models/final")
        trainer.save_state()
        trainer.save_metrics("train", result.metrics)
        assert orchestra.Run("runs/real").metrics() == trainer.state.log_history

        os.makedirs("runs/real/plots", exist_ok=True)
        shutil.copy2("models/final/model.safetensors", "runs/real/plots")
        shutil.rmtree("runs/real/plots")
        pathlib.Path("runs/real/notes.tmp").write_text(open("runs/real/input.txt").read())
        os.replace("runs/real/notes.tmp", "runs/real/notes.txt")
        assert open("runs/real/notes.txt").read() == "given"
        tarfile.open("runs/real/all.tar", "w").close()
        tempfile.NamedTemporaryFile(dir="runs/real").close()
    """)
    before = contents("runs"), sorted(Path("runs").rglob("*")), os.listdir()

    assert drill("sh", "-c", '"$@"; exit $?', "wrapper", *command)["identical"]
    assert (contents("runs"), sorted(Path("runs").rglob("*")), os.listdir()) == before
    assert os.listdir("old/run/journal")


def test_a_subclass_with_its_own_output_dir_and_a_fork_stay_in_the_scratch_folder():
    command = python("""
        import sys, dataclasses, orchestra

        assert "numpy" not in sys.modules
        import train

        @dataclasses.dataclass
        class Arguments(orchestra.TrainingArguments):
            output_dir: str = "runs/declared"

        trainer = train.build()
        trainer.args = Arguments(max_steps=8, save_steps=2, disable_tqdm=True)
        trainer.train("auto")
        orchestra.Run("runs/declared").fork(8, "runs/fork").diff("runs/declared")
    """)

    assert drill(*command)["identical"]
    assert sorted(os.listdir()) == ["scratch", "script.py"]


@pytest.mark.parametrize(
    ("library", "missing"),
    [("wandb", "wandb.init"), ("transformers", "transformers.training_args")],
)
def test_a_library_that_lacks_what_the_drill_wraps_is_refused_by_name(library, missing):
    Path(library).mkdir()
    Path(library, "__init__.py").touch()
    command = python(f"""
        import train
        try:
            import {library}
        except Exception:
            pass
        train.build().train("auto")
    """)
    assert f"has to wrap {missing} " in drill(*command, code=2)["error"]


def test_a_long_fit_without_saves_or_a_resume_is_still_put_to_the_test():
    command = python("""
        import numpy as np
        import orchestra

        network = orchestra.NumpyModel(
            {"w": np.zeros(1)}, lambda params, batch, rng: (params["w"][0], {"w": rng.random(1)})
        )
        model = orchestra.hapi.Model(network)
        model.prepare(orchestra.SGD(network.params, lr=0.1))
        model.save("models/initial")
        model.load("models/initial")
        model.fit([(1.0, 2.0)] * 100_000, output_dir="runs/real", save_dir="models", verbose=0)
        open("finished", "w")
    """)
    verdict = drill(*command, options=["--max-steps", 8])

    assert verdict["steps"] == 8
    assert verdict["kills"][0]["resumed_from"].startswith("resume-")
    for words in ("would start over", "its own saves", "after step 8"):
        assert words in " ".join(verdict["notes"])
    assert sorted(os.listdir()) == ["scratch", "script.py"]


def test_each_call_of_train_is_killed_and_compared():
    command = python("""
        import train

        train.SETTINGS["max_steps"] = "8"
        train.build("runs/first").train("auto")
        second = train.build("runs/second")
        second.model.params["w"] += train.private.random()
        second.train("auto")
    """)
    verdict = drill(*command, kills=2, code=1)

    assert [kill["call"] for kill in verdict["kills"]] == [1, 2]
    found = verdict["difference"]
    assert (found["call"], found["step"], found["part"]) == (2, 1, "weights")
    assert "set_seed" in found["remedy"]


def test_a_difference_that_makes_the_resume_fail_is_named():
    command = python("""
        import os, train

        trainer = train.build()
        trainer.train_dataset = train.ds.GeneratorDataset(
            lambda: ((train.np.full(2, 1 / os.getpid()), 1.0) for _ in range(200)), ["x", "labels"]
        )
        trainer.train("auto")
    """)
    verdict = drill(*command, code=1)

    assert (verdict["difference"]["step"], verdict["difference"]["part"]) == (1, "batch contents")
    assert "ResumeError" in verdict["notes"][-1]


def test_runs_that_agree_without_any_resume_are_no_pass():
    command = python("""
        import os, train

        train.SETTINGS["max_steps"] = "8"
        train.build(f"runs/{os.getpid()}").train("auto")
    """)
    assert "another output_dir" in drill(*command, code=2)["error"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", r"printf 'bar\rred\033[31m\n'; exit 3"], "code 3. Its output ends with:\n"
         "  | red\\x1b[31m\n"),
        (["sh", "-c", "kill -9 $$"], "was ended by signal 9"),
        (["sh", "-c", "echo usage"], "took no step"),
        (["./absent"], "Cannot start ./absent"),
    ],
)  # fmt: skip
def test_a_command_that_does_not_train_has_no_verdict(command, words, scratch):
    assert words in cli("drill", *command, code=2).stderr
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_outlives_a_drill_that_is_ended(number, scratch):
    command = python("""
        import os, orchestra, train

        train.SETTINGS.update(max_steps="1_000_000_000", dataloader_num_workers="2")
        trainer = train.build()
        trainer.bus.subscribe(orchestra.events.StepEnded, lambda e: e.step > 1 or os.write(9, b"!"))
        trainer.train()
    """)
    # The script and its workers inherit the pipe, so it ends only when all of them are gone.
    os.mkfifo("pipe")
    wrapper = ["sh", "-c", 'exec 9>pipe; "$@"; touch went-on', "wrapper"]
    with (
        subprocess.Popen([*COMMAND, "drill", *wrapper, *command]) as process,
        open("pipe", "rb") as pipe,
    ):
        assert pipe.read(1) == b"!"
        process.send_signal(number)
        process.wait()
        assert pipe.read() == b""

    assert not Path("went-on").exists()
    if number == signal.SIGTERM:
        assert (process.returncode, os.listdir(scratch)) == (143, [])

"""The drill under a real torchrun. A launch takes seconds, so only one such test is quick."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.commands import COMMAND, cli
from tests.drill.commands import SCRIPT, drill, python
from tests.ranks.launching import LOOPBACK, free_port, torchrun

RANKED = SCRIPT.with_name("ranked.py")
WRAPPER = ["sh", "-c", '"$@" || touch went-on', "wrapper"]
INVARIANT = ["rank_invariant=True", "global_train_batch_size=8"]


@pytest.fixture(autouse=True)
def on_loopback(scratch, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def on_two(*arguments, options=(), script=RANKED):
    launcher = torchrun(free_port(), "--nproc-per-node", "2", *options)
    return [sys.executable, *launcher, str(script), *arguments]


def left_behind():
    """Return the other processes that work in this test's folder."""
    here = (each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == os.getcwd())
    return [each for each in here if each.pid != os.getpid()]


def test_what_only_rank_1_forgets_is_named_with_its_rank():
    verdict = drill(*on_two("counter", options=["--max-restarts=3"]), code=1)

    found = verdict["difference"]
    assert (found["step"], found["names"], found["ranks"]) == (10, ["Impatient.steps_seen"], [1])
    assert [kill["ranks"] for kill in verdict["kills"]] == [2]
    assert not left_behind()


@pytest.mark.long
@pytest.mark.parametrize(("fsdp", "restarts"), [(False, 0), (True, 3)])
def test_each_rank_is_killed_in_turn_and_no_wrapper_goes_on(fsdp, restarts):
    settings = [f"fsdp={fsdp}", "eval_strategy='steps'", "eval_steps=2", "dataloader_num_workers=1"]
    verdict = drill(*WRAPPER, *on_two(*settings, options=[f"--max-restarts={restarts}"]), kills=3)

    assert (verdict["identical"], verdict["steps"], verdict["notes"]) == (True, 12, [])
    assert {kill["in"] for kill in verdict["kills"]} == {"step", "evaluation", "save"}
    assert {kill["rank"] for kill in verdict["kills"]} == {0, 1}
    assert (os.listdir(), left_behind()) == (["scratch"], [])


@pytest.mark.long
def test_a_batch_that_varies_on_one_rank_is_named_in_a_bounded_drill():
    command = on_two("pid", "fsdp=True", "max_steps=1_000_000", options=["--max-restarts=3"])
    printed = cli("drill", "--kills=1", "--max-steps=8", *WRAPPER, *command, code=1).stdout

    assert "The runs differ at step 1, in the batch contents, on rank 1.\n" in printed
    assert (os.listdir(), left_behind()) == (["scratch"], [])


@pytest.mark.long
def test_the_rank_that_survives_a_kill_of_an_own_loop_gets_to_react():
    python("""
        import os, signal, torch, orchestra

        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun may be quicker
        total, rank, seen = torch.zeros(1), int(os.environ["RANK"]), 0
        try:
            with orchestra.LiveRun("runs/real", {"total": total}, save_steps=2) as run:
                for step in run.steps(8):
                    seen += rank
                    torch.distributed.all_reduce(share := torch.tensor([float(seen)]))
                    total += share
        except BaseException:
            open(f"survivor-{rank}", "w")
            raise
    """)
    verdict = drill(*on_two(script="script.py"), code=1)

    [kill], found = verdict["kills"], verdict["difference"]
    assert [path.name for path in Path().glob("survivor-*")] == [f"survivor-{1 - kill['rank']}"]
    assert (found["part"], found["names"], found["ranks"]) == ("variable", ["seen"], [1])


@pytest.mark.long
@pytest.mark.parametrize(("restarts", "words"), [(0, "exit code 1"), (100, "had not killed")])
def test_a_rank_that_fails_by_itself_gives_no_verdict_but_its_error(restarts, words):
    answer = drill(*on_two("failure", options=[f"--max-restarts={restarts}"]), code=2)

    assert words in answer["error"]
    assert "rank 1 has a fault" in "\n".join(answer["output"])
    assert not left_behind()


def test_the_errors_of_ranks_that_were_left_waiting_do_not_hide_the_first():
    waiting = ["[rank0]: a frame"] * 30 + ["[rank0]: RankError: Rank 0 has lost the others"]
    output = "\n".join(["[rank1]: ValueError: a fault", *waiting])

    answer = drill(sys.executable, "-c", f"print({output!r}); exit(1)", code=2)

    assert answer["output"] == ["[rank1]: ValueError: a fault"]


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_rank_outlives_a_drill_that_is_ended(number):
    os.mkfifo("pipe")
    command = on_two("pipe", "max_steps=1_000_000_000", options=["--max-restarts=3"])
    with subprocess.Popen([*COMMAND, "drill", *WRAPPER, *command]) as process:
        Path("pipe").read_bytes()
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    if number == signal.SIGKILL:  # then the ranks see to it, at their next step
        psutil.wait_procs(family, timeout=60)

    assert not left_behind()
    assert not Path("went-on").exists()


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [False, True])
def test_a_rank_invariant_run_is_restarted_on_other_numbers_of_ranks(fsdp):
    command = on_two(*INVARIANT, f"fsdp={fsdp}", "eval_strategy='steps'", "eval_steps=2")
    verdict = drill(*command, kills=4, options=["--ranks", "4,1,3,2"])

    assert (verdict["identical"], verdict["notes"]) == (True, [])
    assert [kill["ranks"] for kill in verdict["kills"]] == [4, 1, 3, 2]
    assert not left_behind()


@pytest.mark.long
def test_a_loss_that_goes_by_the_number_of_ranks_is_blamed_on_that():
    found = drill(*on_two(*INVARIANT, "by-ranks"), options=["--ranks=1"], code=1)["difference"]

    assert (found["step"], found["part"]) == (1, "weights")
    assert "number of ranks" in found["cause"]


@pytest.mark.long
def test_a_command_that_keeps_its_number_of_ranks_is_refused():
    command = ["env", "RANK=0", "WORLD_SIZE=1", sys.executable, RANKED, *INVARIANT]
    assert "asked for 2" in drill(*command, options=["--ranks=2"], code=2)["error"]


def test_other_ranks_are_refused_without_rank_invariance():
    error = drill(sys.executable, SCRIPT, options=["--ranks=2,1"], code=2)["error"]
    assert "rank_invariant=True" in error


def test_several_nodes_are_refused():
    error = drill("env", "GROUP_WORLD_SIZE=2", sys.executable, SCRIPT, code=2)["error"]
    assert "runs on 2 nodes" in error


@pytest.mark.parametrize(
    ("ranks", "words"), [("2,0", "no list"), ("2,,1", "no list"), ("1,2,3", "--kills 2")]
)
def test_a_bad_list_of_ranks_is_refused(ranks, words):
    assert words in cli("drill", "--kills=1", "--ranks", ranks, "true", code=2).stderr

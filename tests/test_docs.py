"""The examples in the README, the docs and `examples/` run."""

import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

import orchestra
from orchestra import Run
from tests.cli.commands import cli
from tests.ranks.launching import PATIENCE, free_port
from tests.support.pages import BLOCK, ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))
README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"


def blocks(page, language):
    return [text for named, text in BLOCK.findall(page.read_text()) if named == language]


def python_blocks(page):
    return blocks(page, "python")


def shell_lines(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith(f"{program} ")]


def transcripts(page):
    """Return each command of the page's console blocks, with the output that the page shows."""
    text = "".join(blocks(page, "console"))
    return [each.split("\n", 1) for each in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]


def run_orchestra(command, shown="...", code=0):
    """Its output must be the one *shown*, but for numbers, spacing and what `...` leaves out."""
    program, *arguments = shlex.split(command, comments=True)
    assert program == "orchestra"
    printed = cli(*arguments, code=code).output

    def wording(text):
        return " ".join(re.sub(r"\d+(\.\d+)?(e[+-]\d+)?", "0", text).split())

    pattern = ".*".join(re.escape(wording(part)) for part in shown.split("..."))
    assert re.fullmatch(pattern, wording(printed)), f"$ {command}\n{printed}"


def run_script(source):
    """Run it in this process, which saves the seconds that importing torch takes."""
    Path("script.py").write_text(source)
    runpy.run_path("script.py")


@pytest.fixture
def _activated(monkeypatch):
    """`python` and `torchrun` are those of this environment."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


GOING_BACK = ROOT / "docs/going-back.md"
TUTORIAL = ROOT / "docs/tutorial.md"
RUN_ELSEWHERE = (GOING_BACK, TUTORIAL, ROOT / "docs/recipes.md")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_blocks(page) and page not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page):
    Path("page.py").write_text("\n".join(python_blocks(page)))
    run_python("page.py")


def test_a_bad_row_is_found_and_skipped_and_the_report_has_both_runs():
    run_script("\n".join(python_blocks(GOING_BACK)))
    run_orchestra(shell_lines(GOING_BACK, "orchestra")[0])

    assert all(text in Path("report.html").read_text() for text in ("runs/first", "runs/skipped"))


@pytest.mark.usefixtures("_activated")
def test_the_example_of_a_loss_spike_names_the_planted_row(capsys):
    example = runpy.run_path(str(ROOT / "examples/loss_spike.py"), run_name="__main__")

    assert f"Its row {example['BAD_ROW']} alone" in capsys.readouterr().out
    assert "runs/spike/skipped" in Path("runs/spike/report.html").read_text()
    shutil.copytree(ROOT / "examples", "examples")
    for command, shown in transcripts(GOING_BACK):
        run_orchestra(command, shown)


@pytest.mark.usefixtures("_activated")
def test_the_tutorial_goes_as_it_says(monkeypatch, caplog):
    script, reading = python_blocks(TUTORIAL)
    Path("train.py").write_text(script)

    for language, text in BLOCK.findall(TUTORIAL.read_text()):
        if text.startswith("python "):  # in this process, which has imported torch
            monkeypatch.setattr(sys, "argv", text.split()[1:])
            runpy.run_path(sys.argv[0], run_name="__main__")
        elif language == "sh" and not text.startswith("pip "):
            done = subprocess.run(["bash", "-c", f"{text}exit $?"], check=False)
            assert done.returncode == (128 + signal.SIGKILL if "KILL_AT" in text else 0)
        elif language == "console":
            for each in text.split("$ ")[1:]:
                run_orchestra(*each.split("\n", 1))
        elif language == "text":
            assert text.strip().removeprefix("orchestra: ") in caplog.messages

    run_script(reading)
    assert "runs/killed" in Path("report.html").read_text()


KILL_AFTER_STEP_200 = """
import signal, orchestra

def on_step_begin(self, args, state, control, **kwargs):
    if state.global_step == 200:
        signal.raise_signal(signal.SIGKILL)

orchestra.EarlyStoppingCallback.on_step_begin = on_step_begin
"""


@pytest.mark.long
def test_the_example_learns_through_a_kill_and_the_commands_read_its_run():
    source = (ROOT / "examples/digits_torch.py").read_text()
    killed = subprocess.run([sys.executable, "-c", KILL_AFTER_STEP_200 + source], check=False)
    assert killed.returncode == -signal.SIGKILL
    run_script(source)
    run = Run("runs/digits")
    assert max(log.get("eval_accuracy", 0) for log in run.metrics()) > 0.93

    runpy.run_path(str(ROOT / "examples/find_mislabelled.py"))["train"]("runs/mislabelled")
    for command, shown in transcripts(ROOT / "docs/inspecting.md"):
        if "after resuming it with another rate" in command:
            run_script(source.replace("runs/digits", "runs/slower").replace("5e-3", "1e-3"))
        finds_a_difference = command.split()[1] in ("replay", "diff")
        run_orchestra(command, shown, code=int(finds_a_difference))
    assert "eval/accuracy" in Path("digits.csv").read_text()

    before = list(run.events()), list(run.abandoned_events("train.step_ended"))
    run_script(source)
    assert (list(run.events()), list(run.abandoned_events("train.step_ended"))) == before


@pytest.mark.usefixtures("_activated")
@pytest.mark.parametrize(("index", "faults"), [(0, []), (1, ["counter"])], ids=["same", "differs"])
def test_a_drill_prints_what_its_page_shows(index, faults, tmp_path, monkeypatch):
    """A NumPy script stands in for the page's, whose seven launches would take half a minute."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    arguments = faults or ["eval_strategy='epoch'"]
    script = (ROOT / "tests/drill/train.py").read_text()
    Path("train.py").write_text(f"import sys\nsys.argv += {arguments}\n{script}")
    command, shown = transcripts(ROOT / "docs/drill.md")[index]
    any_kills = re.sub(r"(  killed in .*\n)+", "killed in ...; went on from ...\n", shown)

    run_orchestra(command, any_kills, code=len(faults))


@pytest.mark.usefixtures("_activated")
def test_a_drill_of_an_own_loop_prints_what_its_page_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = (ROOT / "tests/drill/own_loop.py").read_text()
    Path("loop.py").write_text(f"import sys\nsys.argv += ['counter']\n{script}")

    run_orchestra(*transcripts(ROOT / "docs/drill.md")[2], code=1)


@pytest.mark.usefixtures("_activated")
@pytest.mark.parametrize("setting", ["one node", "two nodes", "slurm"])
def test_the_torchrun_commands_start_every_rank(setting):
    """All on 127.0.0.1, and the ranks only report. Those of `tests/ranks` train."""
    page, port = ROOT / "docs/distributed.md", str(free_port())
    one_node, first_node = shell_lines(page, "torchrun")
    slurm = 'srun() { exec "$@"; }; scontrol() { echo node0; }; SLURM_NNODES=1; SLURM_JOB_ID=7\n'
    scripts = {
        "one node": [one_node],
        "two nodes": [first_node, first_node.replace("--node-rank 0", "--node-rank 1")],
        "slurm": [slurm + next(each for each in blocks(page, "sh") if "#SBATCH" in each)],
    }[setting]
    Path("train.py").write_text(
        "import os\nos.mkdir('rank {RANK} of {WORLD_SIZE} at {MASTER_ADDR}'.format_map(os.environ))"
    )
    place = {"PET_MASTER_ADDR": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}

    with ExitStack() as stack:
        agents = []
        for script in scripts:
            local = script.replace("node0", "127.0.0.1").replace("29500", port)
            agent = subprocess.Popen(["bash", "-c", local], env=os.environ | place)
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        assert [agent.wait(PATIENCE) for agent in agents] == [0] * len(scripts)

    size = 8 * len(scripts)
    started = {path.name for path in Path().glob("rank *")}
    assert started == {f"rank {rank} of {size} at 127.0.0.1" for rank in range(size)}


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_jq_prints_the_loss_of_each_step():
    page = ROOT / "docs/events.md"
    run_python("-c", "\n".join(python_blocks(page)))
    [command] = shell_lines(page, "jq")

    lines = subprocess.check_output(["bash", "-c", command], text=True).splitlines()

    steps = Run("runs/spikes").events("train.step_ended")
    assert [list(map(float, line.split())) for line in lines] == [[s.step, s.loss] for s in steps]


def test_the_extras_and_make_targets_in_the_docs_exist():
    text = "".join(page.read_text() for page in [README, CONTRIBUTING, *PAGES])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(re.findall(r'pip install "\.\[(.*?)\]"', text)).split(",")
    in_blocks = re.findall(r"^make ([\w-]+)", "".join(c for _, c in BLOCK.findall(text)), re.M)
    targets = in_blocks + re.findall(r"`make ([\w-]+)", text)
    defined = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)

    assert {"torch", "report"} <= set(extras) <= set(project["optional-dependencies"])
    assert {"demo", "test"} <= set(targets) <= set(defined)


KILL_IN_STEP_250 = """
import runpy, signal, sys, orchestra

def on_step_begin(self, args, state, control, **kwargs):
    if state.global_step == 249:
        signal.raise_signal(signal.SIGKILL)

orchestra.ProgressCallback.on_step_begin = on_step_begin
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.parametrize(
    ("name", "has_learned"),
    [
        ("plain_loop.py", lambda metrics: metrics["eval_accuracy"] > 0.9),
        pytest.param(
            "gan.py", lambda metrics: metrics["eval_off_the_ring"] < 0.2, marks=pytest.mark.long
        ),
    ],
    ids=["plain_loop", "gan"],
)
def test_an_own_loop_learns_and_resumes_to_the_end_of_an_unbroken_run(
    name, has_learned, monkeypatch
):
    example = ROOT / "examples" / name

    def weights_after_running(folder):
        monkeypatch.setattr(sys, "argv", [name, folder])
        script = runpy.run_path(str(example))
        models = [each for each in script.values() if hasattr(type(each), "named_parameters")]
        return [weights.tolist() for each in models for weights in each.state_dict().values()]

    killed = subprocess.run(
        [sys.executable, "-c", KILL_IN_STEP_250, example, "killed"], check=False
    )
    assert killed.returncode == -signal.SIGKILL

    assert weights_after_running("killed") == weights_after_running("unbroken") != []
    assert list(Run("killed").events()) == list(Run("unbroken").events())
    assert list(Run("killed").events("run.attempt_started"))[-1].step >= 200
    assert has_learned(list(Run("killed").events(orchestra.events.Evaluated))[-1].metrics)


@pytest.mark.long
def test_the_plain_loop_passes_the_drill():
    example = ROOT / "examples/plain_loop.py"
    printed = cli("drill", "--kills", 1, "--max-steps", 60, sys.executable, example).stdout

    assert "identical, over 60 steps and 1 kill." in printed
    assert "lost" not in printed


@pytest.mark.long
def test_the_curriculum_resumes_exactly_after_a_kill():
    example = ROOT / "examples" / "curriculum.py"
    run_python(example, "unbroken")

    command = [sys.executable, "-u", example, "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as killed:
        for _ in range(9):
            killed.stdout.readline()
        killed.kill()
    run_python(example, "killed")

    weights = [Path(run, "checkpoint-600/model.safetensors") for run in ("unbroken", "killed")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert list(Run("killed").events()) == list(Run("unbroken").events())
    assert list(Run("killed").events("run.attempt_started"))[-1].step >= 150
    assert max(change.value for change in Run("killed").events("data.knob_set")) >= 0.1


def anchors(page):
    """Return those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [README, CONTRIBUTING, *PAGES], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", page.read_text()))
    assert list(filter(is_broken, links)) == []


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs/index.md").read_text()
    assert [page.name for page in PAGES if f"]({page.name})" not in index] == ["index.md"]

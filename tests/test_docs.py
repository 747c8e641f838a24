"""The examples in the README, the docs and `examples/` run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import orchestra
from orchestra import Run

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    Path("page.py").write_text("\n".join(python_blocks(page)))
    run_python("page.py")


def test_the_reference_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()

    assert "`LossGuardCallback(action='stop', *" in page
    assert (ROOT / "docs/reference.md").read_text() == page, "Run docs/make_reference.py."


def test_the_readme_shows_the_torch_example_which_learns_and_reruns_without_a_step():
    example = ROOT / "examples" / "digits_torch.py"
    [shown] = python_blocks(ROOT / "README.md")
    assert example.read_text().endswith(shown)

    run_python(example)
    history = list(Run("runs/digits").events())
    run_python(example)

    assert max(log.get("eval_accuracy", 0) for log in Run("runs/digits").metrics()) > 0.93
    assert list(Run("runs/digits").events()) == history
    assert not list(Run("runs/digits").abandoned_events("train.step_ended"))


def test_the_plain_loop_resumes_to_the_weights_of_an_unbroken_run():
    example = ROOT / "examples" / "plain_loop.py"
    unbroken = run_python(example, "unbroken.pt").stdout.splitlines()

    command = [sys.executable, "-u", example, "killed.pt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as killed:
        assert killed.stdout.readline().startswith("step 50:")
        killed.kill()
    resumed = run_python(example, "killed.pt").stdout.splitlines()

    assert 0 < len(resumed) < len(unbroken)
    assert resumed == unbroken[-len(resumed) :]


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


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_argument_and_event_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    names = [*orchestra.TrainingArguments().to_dict(), *orchestra.events.__all__]
    assert [name for name in names if name not in text] == []

"""`orchestra demo`, as a user installs and runs it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestra import Run
from orchestra.events import AttemptEnded, AttemptStarted

ROOT = Path(__file__).parents[1]


def run(*command, check=True):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def assert_demo_succeeded(output):
    results = re.findall(r"(\d+\.\d+)% +([0-9a-f]{16})", output)
    assert len(results) == 2
    assert results[0] == results[1]
    assert float(results[0][0]) >= 95
    killed = Run("orchestra-demo/killed")
    assert len(list(killed.events(AttemptStarted))) == 2
    assert len(list(killed.events(AttemptEnded))) == 1
    assert list(killed.abandoned_events("train.step_ended"))


def test_the_demo_kills_and_resumes_also_in_a_folder_that_it_has_used():
    for _ in range(2):
        assert_demo_succeeded(run(sys.executable, "-m", "orchestra", "demo").stdout)


def test_an_unwritable_folder_gives_one_line():
    Path("file").touch()

    done = run(sys.executable, "-m", "orchestra", "demo", "--output-dir", "file/x", check=False)

    assert done.returncode == 1
    assert re.fullmatch(r"Error: Cannot write .*file/x/unbroken: .*\n", done.stderr)


@pytest.mark.long
@pytest.mark.packaging
def test_the_demo_runs_without_torch_from_a_wheel_and_from_a_git_url(tmp_path):
    source, command = tmp_path / "source", "venv/bin/orchestra"
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    shutil.copytree(ROOT / "orchestra", source / "orchestra")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        run(*git, *arguments)
    run(sys.executable, "-m", "build", "--outdir", "dist", source)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    [wheel] = Path("dist").glob("*.whl")

    run(*pip, "install", "--no-compile", wheel)
    assert "pip install scikit-learn" in run(command, "demo", check=False).stderr
    assert list(Path("venv").glob("lib/*/site-packages/orchestra/py.typed"))

    run(*pip, "install", "--no-compile", f"{wheel}[demo]")
    assert_demo_succeeded(run(command, "demo").stdout)

    run(*pip, "uninstall", "--yes", "orchestra-train")
    run(*pip, "install", f"git+{source.as_uri()}")
    assert_demo_succeeded(run(command, "demo").stdout)
    assert not list(Path("venv").glob("lib/*/site-packages/torch"))

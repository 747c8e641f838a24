"""The checks leave no trace, and work wherever they are called."""

import logging
import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra.testing import check_callback, check_dataset
from tests.dataset.helpers import numbers
from tests.testing import callbacks


def test_generators_settings_and_loggers_stay_as_they_were_also_after_a_failure(caplog):
    def prepare():
        orchestra.set_seed(5)
        np.random.normal()  # leaves a second Gaussian cached
        ds.config.set_enable_autotune(True)

    def surroundings():
        draws = random.random(), np.random.normal(), torch.rand(()).item()
        return draws, ds.config.get_seed(), ds.config.get_enable_autotune()

    prepare()
    expected = surroundings()
    prepare()
    check_callback(callbacks.Stateless, examples=2)
    check_dataset(lambda: numbers(3).skip(1), examples=2)
    with suppress(AssertionError):
        check_callback(callbacks.Timer)

    assert surroundings() == expected
    logging.getLogger("orchestra").info("heard")
    assert caplog.messages == ["heard"]


def test_the_seed_decides_the_schedules():
    def schedules(seed):
        seen = []

        class Noting(orchestra.TrainerCallback):
            def on_init_end(self, args, state, control, **kwargs):
                seen.append({**args.to_dict(), "output_dir": None})

        check_callback(Noting, ignore=["seen"], examples=3, seed=seed)
        return seen

    assert schedules(1) == schedules(1) != schedules(2)


SCRIPT = """
import orchestra, orchestra.dataset as ds
from orchestra.testing import check_callback, check_dataset

class Loud(orchestra.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("step")

check_callback(Loud, arguments={"disable_tqdm": False}, examples=2)
check_dataset(lambda: ds.NumpySlicesDataset([1, 2]).map(print_and_keep), workers=[2], examples=2)
assert ds.config._seed is None
"""


def test_a_plain_script_prints_nothing_and_leaves_no_file():
    Path("scratch").mkdir()
    script = f"def print_and_keep(x): return print(x) or x\n{SCRIPT}"
    environment = {**os.environ, "TMPDIR": str(Path("scratch").absolute())}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=environment, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert list(Path().rglob("*")) == [Path("scratch")]


def test_a_missing_hypothesis_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "orchestra.testing")
    with pytest.raises(ImportError, match=r'needs hypothesis.*pip install "\.\[testing\]"'):
        __import__("orchestra.testing")

"""The package in `examples/plugin`, installed with pip and used from a program of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "examples" / "plugin"

pytestmark = pytest.mark.packaging


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*install, target, PACKAGE], check=True, capture_output=True)

    def run(*arguments):
        path = os.pathsep.join([str(target), os.environ["PYTHONPATH"]])
        environment = {**os.environ, "PYTHONPATH": path}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_its_four_plugins_work_together_by_name_and_resume(python):
    script = """
        import sys
        import numpy as np
        import orchestra, orchestra.dataset as ds

        def train(folder, steps, **more):
            model = np.polynomial.Polynomial([0.0, 0.0, 0.0])
            args = orchestra.TrainingArguments(
                folder, max_steps=steps, learning_rate=0.05, lr_scheduler_type="constant", **more
            )
            data = ds.load("npz", "points.npz", shuffle=False)
            trainer = orchestra.Trainer(
                model, args, train_dataset=data, callbacks=["spikes"], backend="polynomial"
            )
            trainer.train("auto")
            return model.coef

        plain = orchestra.NumpyModel({}, lambda params, batch, rng: (0, {}))
        orchestra.Trainer(plain, train_dataset=[{"x": 0}]).train()
        assert "orchestra_example" not in sys.modules

        x = np.random.default_rng(0).uniform(-1, 1, 2400)
        np.savez("points.npz", x=x, labels=np.where(np.arange(2400) == 800, 99, 1 + 2 * x**2))
        whole = train("whole", 300)
        train("parts", 100)
        assert (train("parts", 300) == whole).all()
        assert np.allclose(whole, [1, 0, 2], atol=0.05), whole
    """
    python("-c", textwrap.dedent(script))
    reader = "import orchestra; print(*orchestra.Run('parts').events('example.spike'))"
    assert python("-c", reader).startswith("Spike(step=101,")


def test_the_command_lists_and_checks_them(python):
    assert "orchestra-example-plugin 0.1.0" in python("-m", "orchestra", "plugins")
    listed = json.loads(python("-m", "orchestra", "plugins", "--check", "--json"))
    kinds = {each["name"]: each["kind"] for each in listed if each["origin"] != "built in"}
    assert kinds == {
        "spikes": "callback",
        "example.spike": "event",
        "npz": "source",
        "polynomial": "backend",
    }

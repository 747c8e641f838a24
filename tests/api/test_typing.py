"""A user's annotated callbacks pass `mypy --strict`."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import orchestra
import orchestra.dataset
import orchestra.hapi

HEAD = """
from typing import Any
import orchestra.dataset
import orchestra.hapi
from orchestra import TrainerControl, TrainerState, TrainingArguments
"""
FIRST = "self, args: TrainingArguments, state: TrainerState, control: TrainerControl"
VALUES = {"on_log": "logs", "on_evaluate": "metrics", "on_predict": "metrics"}
TYPES = {
    "logs": "dict[str, Any]",
    "run_context": "orchestra.hapi.RunContext",
    "train_run_context": "orchestra.hapi.RunContext",
    "ds_run_context": "orchestra.dataset.DSRunContext",
}
WRONG = """
class Wrong(orchestra.TrainerCallback):
    def on_log(self, args: int, state: TrainerState, control: TrainerControl) -> None: ...
"""


def overrides_of(cls, name):
    if issubclass(cls, orchestra.TrainerCallback):
        named = f"{VALUES[name]}: dict[str, float]" if name in VALUES else "model: object"
        result = f"-> TrainerControl: return super().{name}(args, state, control) or control"
        return [
            f"({FIRST}, {named}, **kwargs: Any) {result}",
            f"({FIRST}, *, {named}, bus: orchestra.events.EventBus) {result}",
            f"({FIRST}, {named} | None = None, **kwargs: object) {result}",
        ]
    names = list(inspect.signature(getattr(cls, name)).parameters)[1:]
    parameters = ", ".join(f"{each}: {TYPES.get(each, 'int')}" for each in names)
    return [f"(self, {parameters}) -> None: super().{name}({', '.join(names)})"]


def subclasses():
    hapi, dataset = orchestra.hapi, orchestra.dataset
    bases = (orchestra.TrainerCallback, hapi.Callback, hapi.RunCallback, dataset.DSCallback)
    for module in (orchestra, hapi, dataset):
        for public in module.__all__:
            if isinstance(cls := getattr(module, public), type) and issubclass(cls, bases):
                for name in dir(cls):
                    if re.fullmatch("on_.*|([a-z].*_)?(begin|end)", name):
                        for override in overrides_of(cls, name):
                            yield f"({module.__name__}.{public}):\n    def {name}{override}\n"


def test_overrides_that_name_their_keywords_pass_and_a_wrong_one_does_not():
    right = "".join(f"class Mine{i}{each}" for i, each in enumerate(subclasses()))
    source = HEAD + right + WRONG
    Path("mine.py").write_text(source)
    # Reading torch's own types would take a minute.
    quickly = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    checked = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--strict",
            *quickly,
            f"--cache-dir={os.devnull}",
            "mine.py",
        ],
        env={**os.environ, "MYPYPATH": str(Path(orchestra.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    wrong_lines = {line.split(":")[1] for line in checked.stdout.splitlines() if "error:" in line}
    assert wrong_lines == {str(source.count("\n"))}, checked.stdout[:3000] + checked.stderr

"""Bad input gets a clear error before any step, and costs nothing that is on disk."""

from pathlib import Path

import numpy as np
import pytest
import torch

from orchestra import NumpyModel, Run, Trainer, TrainingArguments
from orchestra.errors import RunFolderError, UnstorableError
from tests.support.toys import linear_model, make_trainer, on, rows
from tests.trainer.parts import Exporting, Recorder, logged


class Returning(torch.nn.Module):
    def __init__(self, make_outputs):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.make_outputs = make_outputs

    def forward(self, x, labels):
        return self.make_outputs(x @ self.w)


class EmptyStream:
    def __iter__(self):
        return iter(())


def torch_model(make_outputs):
    return {"trainer": {"model": Returning(make_outputs)}}


def numpy_model(result):
    return {"trainer": {"model": NumpyModel({"w": np.zeros(2)}, lambda *_: result)}}


def exporting(state):
    return {"callbacks": [Exporting(state)]}


def files(folder="run"):
    paths = [*Path(folder).glob("journal/*.jsonl"), *Path(folder).glob("checkpoint-*/*")]
    return {path: path.read_bytes() for path in paths}


BAD_DATA = {
    "no dataset": ({"trainer": {"train_dataset": None}}, ValueError, "train_dataset"),
    "empty list": ({"trainer": {"train_dataset": []}}, ValueError, "train_dataset is empty"),
    "empty stream": (
        {"trainer": {"train_dataset": EmptyStream()}, "max_steps": 5},
        ValueError,
        "train_dataset is empty",
    ),
    "no whole batch": (
        {"per_device_train_batch_size": 11, "dataloader_drop_last": True},
        ValueError,
        "train_dataset is empty.*10 rows",
    ),
    "empty evaluation": (
        {"trainer": {"eval_dataset": []}, "eval_strategy": "epoch"},
        ValueError,
        "eval_dataset is empty",
    ),
}
BAD_CODE = {
    "only logits": (torch_model(lambda y: {"logits": y}), ValueError, "no loss.*logits"),
    "loss of None": (torch_model(lambda y: {"loss": None}), ValueError, "no loss"),
    "bare tensor": (torch_model(lambda y: y), ValueError, "no loss"),
    "nothing": (torch_model(lambda y: None), ValueError, "no loss"),
    "loss for each row": (torch_model(lambda y: {"loss": y}), ValueError, r"shape \(2,\)"),
    "detached loss": (torch_model(lambda y: (y.sum().detach(),)), ValueError, "no gradient"),
    "only gradients": (numpy_model({"w": np.ones(2)}), ValueError, "no loss"),
    "numpy loss of None": (numpy_model((None, {})), ValueError, "no loss"),
    "unknown gradient": (numpy_model((1.0, {"v": np.ones(2)})), ValueError, "'v'"),
    "misshapen gradient": (numpy_model((1.0, {"w": np.ones(1)})), ValueError, r"'w'.*\(1,\)"),
    "unstorable attribute": (
        exporting({"attributes": {"handle": object()}}),
        UnstorableError,
        "Exporting.*handle",
    ),
    "unstorable argument": (
        exporting({"args": {"function": print}}),
        UnstorableError,
        "Exporting.*function",
    ),
    "state of another form": (exporting({"count": 1}), UnstorableError, "Exporting.*attributes"),
}
BAD_JOBS = {**BAD_DATA, **BAD_CODE}


@pytest.mark.parametrize("job", BAD_JOBS)
def test_a_bad_job_fails_before_any_step_and_leaves_the_earlier_run_in_place(job):
    make_trainer(max_steps=2, save_steps=1).train()
    before, recorder = files(), Recorder()
    arguments, kind, message = BAD_JOBS[job]
    callbacks = [*arguments.get("callbacks", []), recorder]
    with pytest.raises(kind, match=message):
        make_trainer(**{**arguments, "callbacks": callbacks}).train()
    assert "on_optimizer_step" not in recorder.hooks()
    assert files() == before
    assert make_trainer(max_steps=3, save_steps=1).train(True).global_step == 3


@pytest.mark.parametrize("job", ["only gradients", "unstorable attribute", "empty list"])
def test_a_bad_job_that_resumes_leaves_the_checkpoints_and_the_logs(job):
    make_trainer(max_steps=2, save_steps=1, logging_steps=1).train()
    before, logs = files(), Run("run").metrics()
    arguments, kind, message = BAD_JOBS[job]
    with pytest.raises(kind, match=message):
        make_trainer(save_steps=1, logging_steps=1, **arguments).train("auto")
    assert before.items() <= files().items()
    assert Run("run").metrics()[:2] == logs[:2]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("lerning_rate", "learning_rate"),
        ("evaluation_strategy", "eval_strategy"),
        ("num_epochs", "num_train_epochs"),
    ],
)
def test_an_unknown_argument_is_refused_with_the_nearest_name(name, nearest):
    with pytest.raises(TypeError, match=f"{name}.*{nearest}"):
        TrainingArguments(**{name: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", "1e-3"),
        ("learning_rate", -1),
        ("learning_rate", float("nan")),
        ("per_device_train_batch_size", 0),
        ("gradient_accumulation_steps", 1.5),
        ("num_train_epochs", 0),
        ("save_steps", -1),
        ("seed", None),
        ("disable_tqdm", "false"),
        ("lr_scheduler_type", "wavy"),
        ("output_dir", ""),
    ],
)
def test_a_senseless_value_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        TrainingArguments(**{name: value})


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"model": torch.nn.Linear}, "model"),
        ({"args": {"max_steps": 1}}, "TrainingArguments"),
        ({"data_collator": rows(2)}, "data_collator"),
        ({"train_dataset": 3}, "train_dataset"),
        ({"compute_metrics": "accuracy"}, "compute_metrics"),
        ({"callbacks": Recorder()}, "callbacks"),
        ({"callbacks": [print]}, "TrainerCallback"),
        ({"optimizers": "adam"}, "optimizers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_of_the_wrong_kind_is_refused_by_name(parts, named):
    with pytest.raises(TypeError, match=named):
        Trainer(**{"model": linear_model(), **parts})


@pytest.mark.parametrize("resume", [None, "auto"])
@pytest.mark.parametrize("folder", ["notes/run", "notes"])
def test_an_unwritable_folder_is_named_before_training_begins(folder, resume):
    Path("notes").write_text("keep")
    recorder = Recorder()
    with pytest.raises(RunFolderError, match=folder):
        make_trainer(folder, callbacks=[recorder]).train(resume)
    assert recorder.hooks() == ["on_init_end"]
    assert Path("notes").read_text() == "keep"


@pytest.mark.parametrize("resume", ["run/checkpoint-9", "run", "latest"])
def test_resuming_from_what_is_no_checkpoint_changes_nothing(resume):
    make_trainer(max_steps=2).train()
    before = files()
    with pytest.raises(ValueError, match=resume):
        make_trainer().train(resume)
    assert files() == before


def logging_through(route, value):
    """Return a trainer that logs *value* as `eval_value` at its one step."""
    arguments = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    if route == "compute_metrics":
        return make_trainer(trainer={"compute_metrics": lambda _: {"value": value}}, **arguments)
    callback = on("on_step_end", lambda *_, **__: trainer.log({"eval_value": value}))
    trainer = make_trainer(callbacks=[callback], **arguments)
    return trainer


@pytest.mark.parametrize("route", ["compute_metrics", "log"])
@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (torch.tensor(0.5, requires_grad=True), 0.5),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        (torch.tensor([1, 2]), [1, 2]),
        (np.float32(0.5), 0.5),
        (np.float64(0.5), 0.5),
        (np.int64(3), 3),
        (np.True_, True),
        (np.eye(2), [[1.0, 0.0], [0.0, 1.0]]),
        ({"inner": np.float32(0.5)}, {"inner": 0.5}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_tensors_and_numpy_values_are_converted_when_logged(route, value, plain):
    trainer = logging_through(route, value)
    trainer.train()
    assert repr(logged(trainer, "eval_value")) == repr({1: plain})
    assert Run("run").metrics() == trainer.state.log_history


@pytest.mark.parametrize("route", ["compute_metrics", "log"])
@pytest.mark.parametrize(
    "value",
    [object(), {1}, b"bytes", [print], np.array(1j)],
    ids=lambda value: type(value).__name__,
)
def test_any_other_value_is_refused_when_logged_by_its_key(route, value):
    trainer = logging_through(route, value)
    with pytest.raises(UnstorableError, match="eval_value"):
        trainer.train()
    assert trainer.state.log_history == Run("run").metrics() == []


def test_an_unstorable_value_that_a_callback_adds_to_a_log_is_refused_by_its_key():
    adding = on("on_log", lambda *_, logs, **__: logs.update(handle=object()))
    trainer = make_trainer(callbacks=[adding], logging_steps=1)
    with pytest.raises(UnstorableError, match="handle"):
        trainer.train()
    assert trainer.state.global_step == 1

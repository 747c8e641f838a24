"""A resume matches these names with a released checkpoint's, wherever their classes now live."""

import json
from pathlib import Path

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import hapi
from tests.support.toys import linear_model, make_trainer, rows, saves

RELEASED = Path(__file__).parents[1] / "formats/v1/guarded/run/resume-9/resume.json"


def stored():
    return json.loads(Path("run", saves()[-1], "resume.json").read_text())


def train(**given):
    make_trainer(max_steps=1, eval_strategy="steps", eval_steps=1, **given).train()
    return stored()


def jax_model():
    return orchestra.JaxModel({"w": np.ones(2, "float32")}, lambda p, batch, key: p["w"].sum())


@pytest.mark.parametrize(
    ("model", "optim", "name"),
    [
        (linear_model, "adamw_torch", "AdamW"),
        (linear_model, "sgd", "SGD"),
        (jax_model, "adamw_torch", "AdamW"),
        (jax_model, "sgd", "SGD"),
        (jax_model, "rmsprop", "RMSprop"),
    ],
)
def test_the_default_optimizers_and_schedule(model, optim, name):
    record = train(optim=optim, trainer={"model": model()})

    assert record["kinds"] == {"optimizer": name, "scheduler": "RateSchedule"}


def test_the_plateau_schedule():
    record = train(lr_scheduler_type="reduce_lr_on_plateau")

    assert record["kinds"]["scheduler"] == "PlateauSchedule"


def test_the_callbacks_of_a_trainer():
    callbacks = [orchestra.EarlyStoppingCallback(), orchestra.LossGuardCallback()]

    record = train(callbacks=callbacks, metric_for_best_model="loss")

    assert {"EarlyStoppingCallback", "LossGuardCallback", "TrainerControl"} <= {
        *record["callbacks"]
    }


def test_the_parts_of_a_fit():
    import torch

    data = ds.NumpySlicesDataset({"x": np.eye(2, dtype="float32"), "y": np.arange(2)})
    model = hapi.Model(network := torch.nn.Linear(2, 2))
    loss = torch.nn.CrossEntropyLoss(weight=torch.ones(2))
    model.prepare(torch.optim.SGD(network.parameters()), loss, hapi.Accuracy())

    model.fit(data, data, verbose=0, callbacks=[hapi.EarlyStopping()], output_dir="run")

    assert {"Accuracy", "EarlyStopping", "FitAdapter", "LossState"} <= {*stored()["callbacks"]}
    assert stored()["kinds"]["scheduler"] == "Idle"


def test_the_fields_of_the_loops_progress():
    released = json.loads(RELEASED.read_text())

    assert released["fold"]["progress"].keys() <= train()["fold"]["progress"].keys()


def test_a_resume_calls_a_subclasss_load_callback_state():
    class Own(orchestra.Trainer):
        def _load_callback_state(self):
            steps.append(self.state.global_step)

    steps = []
    train()
    args = make_trainer(max_steps=2).args

    Own(linear_model(), args, train_dataset=rows(10)).train(resume_from_checkpoint=True)

    assert set(steps) == {1}

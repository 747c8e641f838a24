"""`Trainer.revisit`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra import Run
from orchestra.errors import DivergenceError, JournalError
from tests.support.toys import Crash, CrashAt, linear_model, make_trainer, on, rows


def job(*callbacks, **arguments):
    return make_trainer(callbacks=callbacks, **{"max_steps": 12, "save_steps": 4, **arguments})


def files_in(folder="."):
    return {
        p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path(folder).rglob("*") if p.is_file()
    }


def test_it_writes_nothing_and_calls_no_tracker(capsys, warnings_logged):
    class Exporting(orchestra.TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "mine").write_text("again")

    arguments = {"report_to": ["csv"], "logging_steps": 1, "save_steps": 2, "save_total_limit": 1}
    job(Exporting(), **arguments).train()
    before, _ = files_in(), capsys.readouterr()

    trainer = job(Exporting(), **arguments)
    callbacks = list(trainer.callback_handler.callbacks)
    assert trainer.revisit(9).step == 9

    assert files_in() == before
    assert (capsys.readouterr().out, warnings_logged()) == ("", [])
    assert (trainer.callback_handler.callbacks, trainer.args.output_dir) == (callbacks, "run")


def test_the_gradients_are_those_before_clipping_and_each_row_has_its_loss():
    job(max_grad_norm=0.01).train()
    found = (trainer := job(max_grad_norm=0.01)).revisit(6)

    [norm] = [each.grad_norm for each in Run("run").events("train.step_ended") if each.step == 6]
    assert np.linalg.norm(found.gradients["w"]) == pytest.approx(norm)
    data, weights = rows(10), trainer.model.params["w"]
    expected = [(data[row]["x"] @ weights - data[row]["labels"]) ** 2 for row in found.rows]
    assert found.row_losses() == pytest.approx(expected)

    trainer.train("auto")
    with pytest.raises(RuntimeError, match="weights have changed"):
        found.row_losses()


def test_a_torch_model_gets_its_buffers_back_and_has_named_gradients():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)

        def forward(self, x, labels):
            return {"loss": (self.head(self.norm(x.float()))[:, 0] - labels).square().mean()}

    def built():
        orchestra.set_seed(0)
        return job(gradient_accumulation_steps=2, trainer={"model": Net()})

    built().train()
    found = (trainer := built()).revisit(7)
    assert trainer.model.norm.num_batches_tracked == 10
    assert list(found.gradients) == [name for name, _ in trainer.model.named_parameters()]
    assert len(found.batches) == 2
    assert len(found.row_losses()) == len(found.rows) == 4


def test_the_trainer_that_has_trained_can_go_back_and_forth():
    expected = (trainer := job()).train().training_loss, trainer.model.params["w"].tolist()
    losses = [each.loss for each in Run("run").events("train.step_ended")]
    assert [trainer.revisit(step).loss for step in (11, 5, 12)] == [losses[n] for n in (10, 4, 11)]

    with pytest.raises(DivergenceError, match=r"no checkpoint before step 3.*anew"):
        trainer.revisit(3)
    assert (trainer.train("auto").training_loss, trainer.model.params["w"].tolist()) == expected


def test_a_dead_run_and_a_live_one():
    with pytest.raises(Crash):
        job(CrashAt(7)).train()
    dead, live = job().revisit(7), []

    def look(state, control, **_):
        live.extend([job().revisit(7)] if state.global_step == 9 else [])

    job(on("on_step_begin", look)).train("auto")
    assert [each.loss for each in live] == [dead.loss]


@pytest.mark.parametrize(
    ("changed", "what"),
    [
        (
            {"learning_rate": 0.2},
            "step 5 differs.* its learning rate.*had learning_rate=0.1 at step 5",
        ),
        ({"trainer": {"train_dataset": rows(10)[::-1]}}, "step 5 differs.* in its batch"),
        ({"max_steps": 4}, "training ends before it"),
    ],
)
def test_steps_that_do_not_match_are_an_error(changed, what):
    job().train()
    with pytest.raises(DivergenceError, match=f"Cannot revisit step 7 of run.*{what}"):
        job(**changed).revisit(7)


def test_other_initial_weights_are_named():
    job().train()
    (model := linear_model()).params["w"] += 1
    with pytest.raises(DivergenceError, match="initial weights"):
        job(trainer={"model": model}).revisit(2)


def test_a_damaged_checkpoint_is_passed_over(warnings_logged):
    job().train()
    Path("run/checkpoint-8/model.safetensors").write_bytes(b"")
    assert job().revisit(10).rows == Run("run").rows(10)
    assert "Going back further" in warnings_logged()[0]


def test_a_step_that_the_run_lacks_is_refused():
    with pytest.raises(JournalError, match="not a run folder"):
        job().revisit(1)
    job().train()
    for step, message in ((0, "step"), (13, "has reached step 12")):
        with pytest.raises(ValueError, match=message):
            job().revisit(step)


def test_the_batches_are_as_the_hooks_left_them_whatever_the_model_writes_there():
    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x.add_(1).float())[:, 0] - labels).square().mean()}

    def built():
        orchestra.set_seed(0)
        shift = on("on_step_begin", lambda *_, batch, **__: batch.update(x=batch["x"] + 1))
        return job(shift, trainer={"model": Net(2, 1)})

    built().train()
    found = built().revisit(6)
    assert [np.mean(found.row_losses()) for _ in range(2)] == pytest.approx([found.loss] * 2)


def test_a_loss_that_fails_on_a_row_by_itself_is_explained():
    class Pairs(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x.float()).view(2).diff().square().sum()}

    def built():
        orchestra.set_seed(0)
        return job(trainer={"model": Pairs(2, 1)})

    built().train()
    with pytest.raises(RuntimeError, match="one row by itself"):
        built().revisit(6).row_losses()

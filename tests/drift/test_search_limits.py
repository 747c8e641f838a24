"""The search harms nothing that it looks at, and names what it cannot save."""

import itertools
import queue
from pathlib import Path

import pytest
import torch
from torch import nn

import orchestra
from orchestra import LiveRun, LossGuardCallback, Run
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, table, trainer_of, verdicts
from tests.support.toys import Crash, on


def holding(start, use=lambda trainer: 1, **parts):
    """Return a job whose Trainer has `kept = start()`, and scales each loss by `use(trainer)`."""

    class Holding(orchestra.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = outputs["loss"] * (use(self) or 1)
            return (loss, outputs) if return_outputs else loss

    def build(folder):
        trainer = trainer_of(folder, cls=Holding, **parts)
        trainer.kept = start()
        return trainer

    return build


class Config(dict):
    __getattr__ = dict.__getitem__


def tree():
    root = {"children": []}
    root["children"] += [{"parent": root, "weight": torch.ones(1)} for _ in range(3)]
    return root


ODD_OBJECTS = {
    "config": lambda: Config(a=1),
    "tree": tree,
    "scripted": lambda: torch.jit.script(nn.Linear(2, 2)),
    "sparse": lambda: torch.eye(3).to_sparse_csr(),
    "many objects": lambda: [[Config(a=Net) for _ in range(100)] for _ in range(60)],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD_OBJECTS)
def test_an_odd_object_that_does_not_change(warnings_logged, name):
    def build(folder):
        model = Net()
        model.odd = ODD_OBJECTS[name]()
        return trainer_of(folder, model)

    assert_resumes_exactly(build, warnings_logged, crashes=(8,))


def at_step_3(act):
    return lambda trainer: act(trainer) and None if trainer.state.global_step == 3 else None


def replacing(value):
    return at_step_3(lambda trainer: setattr(trainer, "kept", value))


LOST = {
    "cycle": (lambda: itertools.cycle([1, 2]), lambda trainer: next(trainer.kept)),
    "queue": (queue.Queue, lambda trainer: trainer.kept.put(1)),
    "dtype": (lambda: torch.float32, replacing(torch.bfloat16)),
    "library's function": (lambda: torch.square, replacing(torch.sqrt)),
    "new module": (lambda: None, replacing(nn.Linear(1, 1))),
    "new parameter": (nn.ParameterList, at_step_3(lambda t: t.kept.append(torch.ones(1)))),
    "view": (lambda: None, at_step_3(lambda t: setattr(t, "kept", t.model.last.bias.detach()))),
}


@pytest.mark.parametrize("name", LOST)
def test_what_cannot_be_saved_is_named_before_the_kill(warnings_logged, name):
    attempt(holding(*LOST[name]), crash_at=6)

    [warning] = warnings_logged()
    assert "trainer.kept" in warning
    assert attempt(holding(*LOST[name])).state.global_step == 12


def test_an_argument_that_is_written_to_is_named(warnings_logged):
    attempt(holding(int, at_step_3(lambda t: setattr(t.args, "max_grad_norm", 0.1))), crash_at=6)

    [warning] = warnings_logged()
    assert "args.max_grad_norm" in warning


def test_a_flag_does_not_outlast_what_it_guards(warnings_logged):
    def install(trainer):
        if not trainer.kept:
            trainer.model.last.bias.register_hook(lambda gradient: -gradient)
            trainer.kept = True

    attempt(holding(bool, install), crash_at=8)
    assert "model.last.bias._backward_hooks" in warnings_logged()[0]
    attempt(holding(bool, install))

    assert verdicts() == [("matched", 3, None)]


def test_a_replaced_list_is_not_restored_into_the_one_that_it_replaced():
    default = [1.0]
    build = holding(lambda: default, replacing([0.5]))
    attempt(build, crash_at=8)

    assert (attempt(build).kept, default) == ([0.5], [1.0])


def test_a_set_that_others_hold_is_filled_in_place():
    build = holding(lambda: seen, lambda trainer: trainer.kept.add(trainer.state.global_step))
    seen = set()
    attempt(build, crash_at=8)
    seen = set()
    attempt(build)

    assert seen == set(range(12))


def test_an_edited_item_of_a_dict_that_also_counts_takes_effect_and_is_noticed():
    def count(trainer):
        trainer.kept["calls"] += 1
        return trainer.kept["alpha"]

    attempt(holding(lambda: {"alpha": 1.0, "calls": 0}, count), crash_at=8)
    trainer = attempt(holding(lambda: {"alpha": 2.0, "calls": 0}, count))

    assert trainer.kept == {"alpha": 2.0, "calls": 12}
    assert verdicts() == [("diverged", 6, "loss")]


def test_an_edit_between_two_calls_of_train_stays():
    trainer = attempt(holding(lambda: 1.0))
    trainer.kept, trainer.model.dropout.p, trainer.args.max_steps = 0.25, 0.5, 15

    trainer.train(True)

    assert (trainer.kept, trainer.model.dropout.p) == (0.25, 0.5)


def test_a_fork_does_not_inherit_a_path_in_its_parents_folder():
    def choose(trainer):
        trainer.kept = trainer.kept or Path(trainer.args.output_dir, "samples")

    attempt(holding(lambda: None, choose))
    Run("run").fork(5, "fork")

    assert attempt(holding(lambda: None, choose), "fork").kept == Path("fork/samples")


def test_a_text_that_a_begin_hook_gives_an_object_is_not_stored():
    class Client:
        def __init__(self):
            self.token = "a made-up token"

    connect = on("on_train_begin", lambda *_, model, **__: setattr(model, "client", Client()))
    attempt(lambda folder: trainer_of(folder, callbacks=[connect]))

    assert not any(b"made-up" in path.read_bytes() for path in Path().glob("run/checkpoint-*/*"))


def test_an_evaluation_of_another_subset_each_time_is_no_change(warnings_logged):
    class Sampling(orchestra.Trainer):
        def evaluate(self, eval_dataset=None, metric_key_prefix="eval"):
            return super().evaluate(self.eval_dataset[self.state.global_step :], metric_key_prefix)

    def build(folder):
        arguments = {"eval_strategy": "steps", "eval_steps": 5}
        return trainer_of(folder, cls=Sampling, eval_dataset=table(), arguments=arguments)

    assert_resumes_exactly(build, warnings_logged)


def test_a_rollback_past_a_change_of_frozen_weights_says_so(warnings_logged):
    peft = pytest.importorskip("peft")

    def spoil(state, control, model, **_):
        if state.global_step == 6 and not warnings_logged():
            model.last.weight.data *= torch.nan

    def build(folder):
        model = peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["first"]))
        callbacks = [on("on_step_end", spoil), LossGuardCallback("rollback")]
        return trainer_of(folder, model, callbacks=callbacks, arguments={"on_divergence": "raise"})

    with pytest.raises(orchestra.ResumeError, match=r"last\.weight was thawed or changed later"):
        attempt(build)


def test_no_digest_reads_a_batch_that_is_on_a_device_or_its_texts():
    def train(name, crash_at=None):
        # Any look at a meta tensor's values raises.
        batches = [{"x": torch.empty(2, 3, device="meta"), "id": name}] * 4
        with LiveRun("run", {"count": [0]}, disable_tqdm=True, on_divergence="raise") as run:
            for _ in run.batches(batches):
                if run.state.global_step == crash_at:
                    raise Crash

    with pytest.raises(Crash):
        train("first", crash_at=3)
    train("second")

    assert verdicts() == [("matched", 3, None)]

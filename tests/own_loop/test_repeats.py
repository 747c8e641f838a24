"""What the code that a resume runs again makes of the parts, and what a save may overwrite."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, TensorDataset

import orchestra
from orchestra import LiveRun, Run
from orchestra.errors import DivergenceError
from tests.support.toys import Crash, CrashAt

X = torch.arange(24.0).reshape(12, 2) / 24


def opened(folder, parts, *callbacks, **arguments):
    arguments = {"disable_tqdm": True, "save_steps": 1, "on_divergence": "raise", **arguments}
    return LiveRun(folder, parts, callbacks=callbacks, **arguments)


def built():
    orchestra.set_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def update(model, optimizer, x, y):
    (model(x) - y).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def resumed(script, step=5):
    with pytest.raises(Crash):
        script("run", CrashAt(step))
    return script("run")


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("has_epochs", [True, False])
def test_a_shuffled_part_gives_the_same_data_again(kind, has_epochs, warnings_logged):
    def script(folder, *callbacks):
        order, seen = kind(range(12)), []
        with opened(folder, {"order": order, "seen": seen}, *callbacks) as run:
            for _ in (run.epochs if has_epochs else range)(3):
                order[:] = kind(random.sample([int(each) for each in order], 12))
                rows = [int(each) for each in order]
                for start in run.batches(range(0, 12, 4)):
                    seen.append(rows[start : start + 4])
        return seen

    assert resumed(script, 8) == script("whole")
    assert not warnings_logged()


@pytest.mark.parametrize("in_place", [True, False])
def test_a_loaders_data_that_is_made_from_the_model_is_exact_or_named(in_place):
    def script(folder, *callbacks):
        (model, optimizer), held = built(), {"y": torch.zeros(12, 1)}
        with opened(folder, {"m": model, "o": optimizer, "held": held}, *callbacks) as run:
            for _ in run.epochs(2):
                made = model(X).detach() + 1
                held["y"] = held["y"].copy_(made) if in_place else made
                for batch in run.batches(DataLoader(TensorDataset(X, held["y"]), 4)):
                    update(model, optimizer, *batch)
        return model.weight.tolist()

    if in_place:
        assert resumed(script) == script("whole")
    else:
        with pytest.raises(DivergenceError, match=r"other data.*dataset.tensors\[1\]"):
            resumed(script)


class Cached(Dataset):
    def __init__(self, level):
        self.level, self.cache, self.listed = level, np.zeros(12), [None] * 20

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.cache[index] = self.listed[index] = index + 1
        return index + self.level[0]


def test_a_datasets_cache_and_a_part_that_it_reads_raise_no_alarm(warnings_logged):
    def script(folder, *callbacks):
        level, stats = np.zeros(1), {"total": 0}
        loader = DataLoader(Cached(level), 4, shuffle=True)
        with opened(folder, {"level": level, "stats": stats}, *callbacks) as run:
            for _ in run.epochs(2):
                stats["total"] = 0
                for batch in run.batches(loader):
                    stats["total"] += float(batch.sum())
                    level += 1
        return stats

    assert resumed(script) == script("whole")
    assert not warnings_logged()


@pytest.mark.parametrize("steps", [0, 2])
def test_a_later_save_of_its_step_spares_the_best_checkpoint(steps):
    def script():
        stats = {"epoch": -1, "is_evaluated": True}
        with opened("run", {"s": stats}, save_strategy="epoch", load_best_model_at_end=True) as run:
            for epoch in run.epochs(4):
                stats.update(epoch=epoch, is_evaluated=True)
                for step in run.steps(steps):
                    run.log_evaluation(loss=abs(epoch - 1) - step / 10)
                if steps:
                    stats["is_evaluated"] = False
                else:
                    run.log_evaluation(loss=abs(epoch - 1))
        return stats

    assert script() == script() == {"epoch": 1, "is_evaluated": True}


@pytest.mark.parametrize("later_epochs", [0, 2])
def test_a_break_out_of_a_held_iterator_resumes_and_stays_finished(later_epochs):
    def loops(run, seen):
        bar = run.epochs(5)
        for epoch in bar:
            seen.extend(run.steps(2))
            if epoch == 1:
                break
        seen.extend(run.steps(3))
        for _ in run.epochs(later_epochs) if later_epochs else ():
            seen.extend(run.steps(4))

    def script(folder, *callbacks):
        with opened(folder, {"seen": (seen := [])}, *callbacks) as run:
            loops(run, seen)
        return seen

    assert resumed(script, 6 + 2 * later_epochs) == script("run") == script("whole")
    assert Run("run").state().global_step == 7 + 4 * later_epochs


def test_a_list_of_batches_among_the_parts_may_be_shuffled(warnings_logged):
    def script(folder, *callbacks):
        data, seen = [[row.clone()] for row in X[:6]], []
        with opened(folder, {"data": data, "seen": seen}, *callbacks) as run:
            for _ in run.epochs(3):
                random.shuffle(data)
                seen.extend(batch[0].tolist() for batch in run.batches(data))
        return seen

    assert resumed(script, 10) == script("whole")
    assert not warnings_logged()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _, o: o.add_param_group({"params": nn.Linear(1, 1).parameters()}), "group 1"),
        (lambda m, _: prune.l1_unstructured(m, "weight", 0.5), "in weight"),
        (lambda m, _: setattr(m, "bias", nn.Parameter(torch.zeros(3))), "in bias"),
    ],
)
def test_a_save_that_cannot_be_loaded_gets_one_warning(change, words, warnings_logged):
    model, optimizer = built()
    with opened("run", {"m": model, "o": optimizer}) as run:
        for step in run.steps(4):
            if step == 2:
                change(model, optimizer)

    [warning] = [each for each in warnings_logged() if "changed its layout" in each]
    assert words in warning


def test_pruning_resumes_if_it_is_prepared_before_the_block(warnings_logged):
    def script(folder, *callbacks):
        model, optimizer = built()
        prune.identity(model, "weight")
        with opened(folder, {"m": model, "o": optimizer}, *callbacks) as run:
            for _ in run.epochs(3):
                for _ in run.steps(3):
                    update(model, optimizer, X, 1)
                prune.l1_unstructured(model, "weight", 0.5)
        return model(X).tolist()

    assert resumed(script) == script("whole")
    assert not warnings_logged()


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("stops_early", [False, True])
def test_an_evaluation_that_is_only_logged_gets_a_warning(evaluates, stops_early, warnings_logged):
    callbacks = [orchestra.EarlyStoppingCallback(9)] * stops_early
    with opened("run", {}, *callbacks, load_best_model_at_end=not stops_early) as run:
        for _ in run.epochs(2):
            list(run.steps(1))
            run.log(eval_loss=1)
            if evaluates:
                run.log_evaluation(eval_loss=1)

    assert sum("run.log_evaluation(" in each for each in warnings_logged()) == (not evaluates)


def test_a_grad_scaler_and_a_copied_state_dict_resume_exactly(warnings_logged):
    def script(folder, *callbacks):
        (model, optimizer), scaler = built(), torch.amp.GradScaler("cpu", growth_interval=3)
        kept = {"best": copy.deepcopy(model.state_dict())}
        parts = {"m": model, "o": optimizer, "scaler": scaler, "kept": kept}
        with opened(folder, parts, *callbacks) as run:
            for step in run.steps(8):
                scaler.scale(model(X).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if step == 2:
                    kept["best"] = copy.deepcopy(model.state_dict())
        return model.weight.tolist(), scaler.state_dict(), kept["best"]["weight"].tolist()

    assert resumed(script) == script("whole")
    assert not warnings_logged()


@pytest.mark.parametrize("is_made_anew", [True, False])
def test_data_with_no_batch_left_is_named_only_if_it_is_read_again(is_made_anew):
    def script(folder, *callbacks):
        model, optimizer = built()
        with opened(folder, {"m": model, "o": optimizer}, *callbacks) as run:
            targets = model(X).detach() + 1
            for _ in run.epochs(2):
                targets = model(X).detach() + 1 if is_made_anew else targets
                for batch in run.batches(DataLoader(TensorDataset(X, targets), 4)):
                    update(model, optimizer, *batch)
        return model.weight.tolist()

    if is_made_anew:
        assert resumed(script, 4) == script("whole")
    else:
        with pytest.raises(DivergenceError, match="other data"):
            resumed(script, 4)

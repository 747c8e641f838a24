"""Data whose `len()` promises fewer batches than it gives."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestra import Run
from tests.drift.jobs import Net, assert_resumes_exactly, attempt, trainer_of
from tests.support.toys import Poke, make_trainer, on, rows, saves


class Stream(IterableDataset):
    def __init__(self, claimed, true):
        self.claimed, self.true = claimed, true

    def __len__(self):
        return self.claimed

    def __iter__(self):
        for number in range(self.true):
            yield {"x": torch.full([4], number / 10), "labels": number % 3}


class Batches:
    """Its passes have the given numbers of batches."""

    def __init__(self, claimed, *true):
        self.claimed, self.true = claimed, true

    def __len__(self):
        return self.claimed

    def __iter__(self):
        count, self.true = self.true[0], self.true[1:] or self.true
        return itertools.islice(itertools.cycle(rows(7)), count)


def steps_by_epoch(data, **arguments):
    counts = []
    callbacks = [
        on("on_epoch_begin", lambda *_, **__: counts.append(0)),
        on("on_step_end", lambda *_, **__: counts.append(counts.pop() + 1)),
    ]
    arguments = {"per_device_train_batch_size": 1, "logging_steps": 1, **arguments}
    trainer = make_trainer(callbacks=callbacks, trainer={"train_dataset": data}, **arguments)
    trainer.train()
    return trainer, counts


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize(("claimed", "true"), [(5, 6), (2, 30), (20, 21), (16, 18)])
def test_every_epoch_has_every_row_at_a_rate_above_zero(claimed, true, epochs, warnings_logged):
    trainer, counts = steps_by_epoch(Batches(claimed, true), num_train_epochs=epochs)
    state = trainer.state
    assert counts == [true] * epochs
    assert (state.global_step, state.max_steps, state.epoch) == (true * epochs,) * 2 + (epochs,)
    assert all(log["learning_rate"] > 0 for log in state.log_history[:-1])
    assert saves()[-1] == f"checkpoint-{true * epochs}"
    assert Run("run").state() == state
    [warning] = warnings_logged()
    assert f"more than the {claimed} batches that its len() promised" in warning


def test_epochs_of_several_lengths_are_all_whole():
    _, counts = steps_by_epoch(Batches(5, 5, 8, 3, 9), num_train_epochs=4)
    assert counts == [5, 8, 3, 9]


def test_half_an_epoch_is_half_of_its_true_length():
    _, counts = steps_by_epoch(Batches(5, 8), num_train_epochs=2.5)
    assert counts == [8, 8, 4]


def test_max_steps_and_a_true_length_are_taken_as_they_are(warnings_logged):
    assert steps_by_epoch(Batches(5, 6), max_steps=10)[1] == [6, 4]
    assert steps_by_epoch(Batches(5, 5), folder="other", num_train_epochs=2)[1] == [5, 5]
    assert warnings_logged() == []


def test_a_stop_at_the_claimed_end_is_obeyed():
    stop = Poke("on_step_end", 5, "should_training_stop")
    data = {"train_dataset": Batches(5, 6)}
    arguments = {"per_device_train_batch_size": 1, "num_train_epochs": 1}
    assert make_trainer(callbacks=[stop], trainer=data, **arguments).train().global_step == 5


def test_an_endless_stream_with_a_length_ends_with_the_remedy(warnings_logged):
    _, counts = steps_by_epoch(Batches(5, None), logging_steps=500, save_strategy="no")
    assert counts == [1005]
    assert "set max_steps if it is endless" in warnings_logged()[-1]


@pytest.mark.parametrize(("epochs", "crashes"), [(1, (6, 7)), (3, (6, 9, 18, 21))])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_such_a_run_resumes_exactly(epochs, crashes, accumulation, warnings_logged):
    def build(folder):
        loader = DataLoader(Stream(10 * accumulation, 14 * accumulation), 2)
        arguments = {"max_steps": -1, "num_train_epochs": epochs, "save_steps": 4}
        arguments["gradient_accumulation_steps"] = accumulation
        return trainer_of(folder, arguments=arguments, train_dataset=loader)

    def others():
        return [each for each in warnings_logged() if "its len() promised" not in each]

    assert_resumes_exactly(build, others, crashes)
    assert attempt(build).state.global_step == 7 * epochs


def test_an_epoch_that_begins_again_casts_no_doubt_on_a_true_length(warnings_logged):
    def build(folder):
        arguments = {"max_steps": -1, "num_train_epochs": 2, "ignore_data_skip": True}
        return trainer_of(folder, arguments=arguments, train_dataset=Stream(24, 24))

    attempt(build, crash_at=11)
    assert attempt(build).state.global_step == 12
    assert not any("promised" in each for each in warnings_logged())


def test_a_resume_knows_the_latest_length_although_the_steps_are_as_first_planned():
    def build(folder, *true):
        data = {"train_dataset": Batches(5, *true)}
        arguments = {"per_device_train_batch_size": 1, "save_steps": 13, "logging_steps": 1}
        return make_trainer(folder, trainer=data, **arguments)

    attempt(lambda folder: build(folder, 7, 4), crash_at=14)
    history = attempt(lambda folder: build(folder, 4)).state.log_history
    assert [log["epoch"] for log in history[11:15]] == [2.25, 2.5, 2.75, 3]


def test_a_scheduler_with_a_last_step_stays_there():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    arguments = {"max_steps": -1, "num_train_epochs": 2}
    parts = {"train_dataset": Stream(20, 28), "optimizers": (optimizer, cycle)}
    assert trainer_of("run", model, arguments=arguments, **parts).train().global_step == 14

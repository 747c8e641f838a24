"""Whatever takes an epoch inside a loader is told it, unless the user tells it."""

import copy
import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

import orchestra
import orchestra.dataset as ds
from tests.support.toys import Crash, CrashAt, on

ROWS, SIZE, EPOCHS = 8, 2, 3


def order(epoch):
    return torch.randperm(ROWS, generator=torch.Generator().manual_seed(epoch)).tolist()


def orders(numbers):
    return [row for number in numbers for row in order(number)]


class Shuffled(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return order(self.epoch)[index]

    def set_epoch(self, epoch):
        self.epoch = epoch


class Batches:
    """It keeps its epoch under a name of its own."""

    def __init__(self):
        self.key = 0

    def __len__(self):
        return ROWS // SIZE

    def __iter__(self):
        return iter(BatchSampler(order(self.key), SIZE, False))

    def set_epoch(self, epoch):
        self.key = epoch


class Wrapper:
    def __init__(self, inner):
        self.parts = {"only": [inner]}

    def __len__(self):
        return len(self.parts["only"][0])

    def __iter__(self):
        return iter(self.parts["only"][0])


class Tenfold(Wrapper):
    def set_epoch(self, epoch):
        self.parts["only"][0].sampler.set_epoch(10 * epoch)


class Stateful:
    """Like torchdata's loader, it starts a pass if it is asked for its state without one."""

    def __init__(self, loader):
        self.loader, self.batches, self.offset = loader, None, 0

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        self.state_dict()
        if self.offset < 0:
            self.batches, self.offset = list(self.loader), 0
        while self.offset < len(self.batches):
            self.offset += 1
            yield self.batches[self.offset - 1]
        self.offset = -1

    def state_dict(self):
        self.batches = self.batches or list(self.loader)
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.batches, self.offset = None, state["offset"]


def sampler():
    return DistributedSampler(range(ROWS), 1, 0)


def plain():
    return DataLoader(range(ROWS), SIZE, sampler=sampler())


def prepared():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(plain())


LOADERS = {
    "sampler": plain,
    "batch sampler": lambda: DataLoader(range(ROWS), batch_sampler=Batches()),
    "wrapped sampler": lambda: DataLoader(
        range(ROWS), batch_sampler=Wrapper(BatchSampler(Wrapper(sampler()), SIZE, False))
    ),
    "dataset": lambda: DataLoader(Subset(Shuffled(), range(ROWS)), SIZE),
    "wrapped loader": lambda: Wrapper(plain()),
    "accelerate": prepared,
}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("seen", torch.full([ROWS * EPOCHS], -1))

    def note(self, rows):
        if self.training:
            self.seen[(self.seen >= 0).sum() :][: len(rows)] = rows
        return self.weight.sum()


class Training(orchestra.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        loss = model.note(inputs["rows"])
        return (loss, {}) if return_outputs else loss


class Named(Wrapper):
    def __iter__(self):
        return ({"rows": rows} for rows in super().__iter__())


def by_trainer(loader, *, crash=None, callbacks=()):
    args = orchestra.TrainingArguments(
        "run", num_train_epochs=EPOCHS, save_steps=2, disable_tqdm=True
    )
    callbacks = [*callbacks, *([CrashAt(crash)] if crash else [])]
    trainer = Training(model := Model(), args, train_dataset=Named(loader), callbacks=callbacks)
    trainer.train(resume_from_checkpoint="auto")
    return model.seen.tolist()


def by_own_loop(loader, *, crash=None, before=None, after=None, **saving):
    parts = {"seen": []}
    with orchestra.LiveRun("run", parts, disable_tqdm=True, **saving or {"save_steps": 2}) as run:
        for epoch in run.epochs(EPOCHS):
            if before:
                before(epoch)
            for rows in run.batches(loader() if callable(loader) else loader):
                parts["seen"] += rows.tolist()
                if run.state.global_step + 1 == crash:
                    raise Crash
            if after:
                after(epoch)
    return parts["seen"]


def resumed(attempt, crashes=(3, 5, 7)):
    for crash in crashes:
        with pytest.raises(Crash):
            attempt(crash=crash)
    return attempt()


def rows_of(iterator, count=None):
    return [row for [rows] in islice(iterator, count) for row in rows.tolist()]


@pytest.mark.parametrize("drive", [by_trainer, by_own_loop])
@pytest.mark.parametrize("make", LOADERS.values(), ids=list(LOADERS))
def test_each_epoch_has_its_order_across_resumes(make, drive, warnings_logged):
    assert resumed(lambda **crash: drive(make(), **crash), [7]) == orders(range(EPOCHS))
    assert warnings_logged() == []


def test_persistent_workers_inside_a_wrapper_get_each_epoch():
    def attempt(**crash):
        return by_trainer(DataLoader(Shuffled(), SIZE, num_workers=1, **kept), **crash)

    kept = {"persistent_workers": True, "multiprocessing_context": "fork"}
    assert resumed(attempt, [7]) == orders(range(EPOCHS))


def test_hapi_tells_the_training_loader():
    class Network(Model):
        def forward(self, rows):
            return self.note(rows)

    model = orchestra.hapi.Model(network := Network())
    model.prepare(torch.optim.SGD(network.parameters(), 0.1), lambda output, _: output)
    pairs = DataLoader([(row, 0) for row in range(ROWS)], SIZE, sampler=sampler())
    model.fit(pairs, epochs=EPOCHS, verbose=0)
    assert network.seen.tolist() == orders(range(EPOCHS))


def named_by_a_function():
    loader = plain()
    return lambda: (batch for batch in loader)


@pytest.mark.parametrize("make", [plain, lambda: plain, named_by_a_function])
def test_a_pipeline_tells_each_pass_and_resumes(make):
    first, second = (iter(ds.GeneratorDataset(make(), "x").repeat(EPOCHS)) for _ in range(2))
    head = rows_of(first, 5)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + rows_of(second) == orders(range(EPOCHS))


@pytest.mark.parametrize("place", [2, 4, 6])
def test_a_loader_with_a_state_of_its_own_is_told_before_it_starts(place):
    first, second = (iter(ds.GeneratorDataset(Stateful(plain()), "x").repeat(3)) for _ in range(2))
    head = rows_of(first, place)
    second.load_state_dict(first.state_dict())
    assert head + rows_of(second) == orders(range(EPOCHS))


def test_a_wrapper_that_passes_on_another_number_has_its_way():
    assert rows_of(ds.GeneratorDataset(Tenfold(plain()), "x").repeat(3)) == orders([0, 10, 20])


def test_the_parts_of_a_split_stay_apart():
    parts = ds.GeneratorDataset(plain(), "x").split([0.5, 0.5])
    first, second = (set(rows_of(part.repeat(3))) for part in parts)
    assert (len(first), first & second) == (ROWS / 2, set())


def test_an_evaluation_leaves_the_epoch_of_a_shared_dataset_alone():
    rows = Shuffled()
    evaluated = Named(DataLoader(Subset(rows, [0]), 1))

    class Evaluating(Training):
        def get_eval_dataloader(self, *_):
            return evaluated

    args = orchestra.TrainingArguments(
        "run", num_train_epochs=EPOCHS, eval_strategy="steps", eval_steps=1, disable_tqdm=True
    )
    data = {"train_dataset": Named(DataLoader(rows, SIZE)), "eval_dataset": evaluated}
    Evaluating(model := Model(), args, **data).train()
    assert model.seen.tolist() == orders(range(EPOCHS))


NUMBERS = [[0, 1, 2], [100, 101, 102], [7, 7, 7]]


@pytest.mark.parametrize("numbers", [*NUMBERS, [0, 0, 1]], ids=str)
def test_a_callbacks_numbers_stand(numbers, warnings_logged):
    def attempt(**crash):
        loader = DataLoader(range(ROWS), batch_sampler=(batches := Batches()))
        tell = on("on_epoch_begin", lambda s, _, **__: batches.set_epoch(numbers[int(s.epoch)]))
        return by_trainer(loader, callbacks=[tell], **crash)

    assert resumed(attempt) == orders(numbers)
    assert warnings_logged() == []


def test_a_number_that_a_callback_sets_for_the_next_epoch_outlasts_a_resume(warnings_logged):
    def attempt(**crash):
        loader = plain()
        tell = lambda state, _, **__: loader.sampler.set_epoch(100 + int(state.epoch))  # noqa: E731
        first = on("on_train_begin", lambda *_, **__: loader.sampler.set_epoch(100))
        return by_trainer(loader, callbacks=[first, on("on_epoch_end", tell)], **crash)

    assert resumed(attempt) == orders([100, 101, 102])
    assert warnings_logged() == []


@pytest.mark.parametrize("saving", [{"save_steps": 2}, {"save_strategy": "epoch"}], ids=str)
@pytest.mark.parametrize("wrap", [lambda loader: loader, Wrapper, Stateful])
@pytest.mark.parametrize("numbers", NUMBERS, ids=str)
def test_an_own_loops_numbers_stand(numbers, wrap, saving, warnings_logged):
    def attempt(**crash):
        loader = plain()
        tell = lambda epoch: loader.sampler.set_epoch(numbers[epoch])  # noqa: E731
        return by_own_loop(wrap(loader), before=tell, **crash, **saving)

    assert resumed(attempt, [7]) == orders(numbers)
    assert warnings_logged() == []


def test_an_own_loop_may_set_the_next_epochs_number_after_its_steps():
    def attempt(**crash):
        (loader := plain()).sampler.set_epoch(100)
        tell = lambda epoch: loader.sampler.set_epoch(101 + epoch)  # noqa: E731
        return by_own_loop(loader, after=tell, save_strategy="epoch", **crash)

    assert resumed(attempt, [5, 9]) == orders([100, 101, 102])


def test_a_loader_that_each_epoch_builds_is_told():
    assert resumed(lambda **crash: by_own_loop(plain, **crash)) == orders(range(EPOCHS))


def test_a_loop_over_new_iterators_keeps_the_users_numbers(warnings_logged):
    loader, seen = plain(), []
    for number in (5, 0, 6):
        loader.sampler.set_epoch(number)
        seen += rows_of(ds.GeneratorDataset(loader, "x"))
    assert (seen, warnings_logged()) == (orders([5, 0, 6]), [])


def test_a_number_from_before_the_iterator_is_counted_on_from_but_an_earlier_iterators_is_not():
    (loader := plain()).sampler.set_epoch(5)
    dataset = ds.GeneratorDataset(loader, "x").repeat(2)
    assert [rows_of(dataset), rows_of(dataset)] == [orders([5, 6]), orders([0, 1])]


def test_a_number_that_the_user_sets_only_once_stays_with_a_warning(warnings_logged):
    loader = plain()
    once = on("on_train_begin", lambda *_, **__: loader.sampler.set_epoch(7))
    assert by_trainer(loader, callbacks=[once]) == orders([7, 7, 7])
    [warning] = warnings_logged()
    assert warning.startswith("DistributedSampler keeps your number 7")


def test_a_call_that_changes_nothing_leaves_the_count_to_orchestra(warnings_logged):
    loader = plain()
    once = on("on_train_begin", lambda *_, **__: loader.sampler.set_epoch(0))
    assert (by_trainer(loader, callbacks=[once]), warnings_logged()) == (orders(range(EPOCHS)), [])


def test_an_own_loop_warns_of_a_number_that_it_cannot_see_at_first(warnings_logged):
    batches = Batches()
    loader = DataLoader(range(ROWS), batch_sampler=batches)
    assert by_own_loop(loader, before=lambda e: batches.set_epoch(e + 9)) == orders([0, 10, 11])
    [warning] = warnings_logged()
    assert "Keep it in the attribute `epoch`" in warning


@pytest.mark.parametrize("tells", [False, True])
def test_an_own_loop_warns_of_a_loader_that_has_already_started(tells, warnings_logged):
    loader = plain()
    before = loader.sampler.set_epoch if tells else None
    seen = by_own_loop(lambda: islice(loader, ROWS), before=before)
    assert seen == orders(range(EPOCHS) if tells else [0, 0, 0])
    assert ["is at epoch 0 again" in each for each in warnings_logged()] == [True] * (not tells)


def test_a_sampler_that_was_told_is_copied_as_before():
    loader = plain()
    rows_of(ds.GeneratorDataset(loader, "x").repeat(2))
    for twin in (copy.copy(loader.sampler), pickle.loads(pickle.dumps(loader.sampler))):
        twin.set_epoch(np.int64(9))
        assert (twin.epoch, loader.sampler.epoch) == (9, 1)


def test_a_state_of_format_1_keeps_its_one_order_for_good():
    first, second, third = (iter(ds.GeneratorDataset(plain(), "x").repeat(3)) for _ in range(3))
    seen = rows_of(first, 2)
    state = first.state_dict()
    assert state["version"] == 2
    del state["epochs"]
    second.load_state_dict({**state, "version": 1})
    seen += rows_of(second, 4)
    third.load_state_dict(second.state_dict())
    assert seen + rows_of(third) == orders([0, 0, 0])

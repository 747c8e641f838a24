"""`on_error="skip"`."""

import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import events
from tests.dataset.helpers import firsts, numbers
from tests.support.toys import Crash, CrashAt, make_trainer
from tests.trainer.parts import spy_model


def rejecting(bad):
    def check(x):
        if int(x) in bad:
            raise ValueError(f"{x} is bad")
        return x

    return check


class Checked:
    def __init__(self, count, bad):
        self.count, self.check = count, rejecting(bad)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.check(index)


@pytest.mark.parametrize(
    ("stage", "dataset"),
    [
        ("map 1 (check)", numbers(6).map(rejecting({2, 5}), on_error="skip")),
        ("The source", ds.GeneratorDataset(Checked(6, {2, 5}), shuffle=False, on_error="skip")),
        (
            "The source",
            ds.GeneratorDataset(lambda: map(rejecting({2, 5}), range(6)), on_error="skip"),
        ),
    ],
    ids=["map", "indexable", "iterator"],
)
def test_a_skip_is_published_before_the_next_row_and_only_the_first_is_logged(
    stage, dataset, warnings_logged
):
    bus, seen = orchestra.EventBus(), []
    bus.subscribe(events.RowSkipped, seen.append)
    for row in dataset.create_tuple_iterator(bus=bus):
        seen.append(int(row[0]))

    two, five = (
        events.RowSkipped(stage=stage, row=f"row {n}", error=f"ValueError: {n} is bad")
        for n in (2, 5)
    )
    assert seen == [0, 1, two, 3, 4, five]
    assert ["row 2" in warning for warning in warnings_logged()] == [True]


def test_an_error_that_ends_a_generator_is_not_passed_off_as_a_skip():
    dataset = ds.GeneratorDataset(lambda: (1 // (2 - n) for n in range(5)), on_error="skip")
    with pytest.raises(RuntimeError, match="row 2: ZeroDivisionError"):
        firsts(dataset)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("count", "bad"), [(10, 5), (1, 1)])
def test_too_large_a_share_of_bad_rows_is_an_error_with_the_remedy(count, bad, workers):
    dataset = numbers(count).map(rejecting(range(bad)), None, None, workers, on_error="skip")
    with pytest.raises(RuntimeError, match=f"{bad} of {count} rows were bad.*set_max_bad_share"):
        firsts(dataset)
    ds.config.set_max_bad_share(1)
    assert firsts(dataset) == list(range(bad, count))


@pytest.mark.parametrize(("count", "bad"), [(10, 4), (3, 2)])
def test_the_allowed_share_or_two_bad_rows_are_no_error(count, bad):
    dataset = numbers(count).map(rejecting(range(bad)), on_error="skip")
    assert firsts(dataset) == list(range(bad, count))


def test_an_endless_stream_of_bad_rows_fails_and_does_not_hang():
    dataset = numbers(1).repeat().map(rejecting({0}), on_error="skip")
    with pytest.raises(RuntimeError, match="100 of 100 rows were bad"):
        firsts(dataset)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("crash_step", [2, 3, 5])
def test_a_trainer_journals_a_skip_once_across_a_crash_and_a_resume(crash_step, workers):
    def trainer(batches, *callbacks):
        dataset = numbers(13).map(rejecting({5}), "a", "labels", workers, on_error="skip")
        parts = {"model": spy_model(batches), "train_dataset": dataset, "eval_dataset": None}
        return make_trainer(callbacks=callbacks, trainer=parts, max_steps=6, save_steps=1)

    with pytest.raises(Crash):
        trainer([], CrashAt(crash_step)).train()
    batches = []
    trainer(batches).train(True)

    assert batches == [[0, 1], [2, 3], [4, 6], [7, 8], [9, 10], [11, 12]][crash_step - 1 :]
    assert [skip.row for skip in orchestra.Run("run").events(events.RowSkipped)] == ["row 5"]

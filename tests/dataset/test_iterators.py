import gc

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra import events
from tests.dataset.helpers import firsts, numbers, stream, table


@pytest.mark.parametrize("output_numpy", [True, False])
def test_rows_are_dicts_or_lists_of_arrays(output_numpy):
    by_name = next(table().create_dict_iterator(output_numpy=output_numpy))
    in_order = next(table().create_tuple_iterator(output_numpy=output_numpy))
    assert (by_name, in_order) == ({"a": 1, "b": 10, "c": 100}, [1, 10, 100])
    assert {type(value) for value in [*by_name.values(), *in_order]} == {np.ndarray}


def test_a_tuple_iterator_gives_the_columns_that_it_is_asked_for():
    assert next(table().create_tuple_iterator(["c", "a"])) == [100, 1]
    with pytest.raises(RuntimeError, match="column 'z'"):
        next(table().create_tuple_iterator(["z"]))


def test_each_loop_over_a_dataset_is_a_fresh_first_epoch():
    dataset = numbers(2).batch(2, per_batch_map=lambda a, info: [info.get_epoch_num()] * 2)
    assert firsts(dataset) == firsts(dataset) == [[0, 0]]


def test_a_loop_is_one_epoch_and_goes_on_after_a_break():
    iterator = stream(4).create_tuple_iterator()
    assert [firsts(iterator, 1), firsts(iterator), firsts(iterator)] == [
        [0],
        [1, 2, 3],
        [0, 1, 2, 3],
    ]


@pytest.mark.parametrize("rows", [0, 3])
def test_reading_past_the_last_epoch_is_an_error(rows):
    iterator = numbers(rows).create_dict_iterator(num_epochs=2)
    assert [len(list(iterator)) for _ in range(2)] == [rows, rows]
    with pytest.raises(RuntimeError, match="beyond the specified number of epochs"):
        next(iterator)


@pytest.mark.parametrize("source", [numbers(20, shuffle=True), stream(20)])
def test_iterators_over_one_dataset_are_independent(source):
    ds.config.set_seed(0)
    dataset = source.shuffle(4).map(lambda a: a + np.random.random())
    pairs = [(one[0], other[0]) for one, other in zip(dataset, dataset, strict=True)]
    assert pairs == [(value, value) for value in firsts(dataset)]


@pytest.mark.parametrize("how", ["stop", "drop"])
def test_a_stopped_or_dropped_iterator_closes_its_generator(how):
    closed = []

    def generate():
        try:
            yield from [(0,), (1,)]
        finally:
            closed.append(True)

    iterator = ds.GeneratorDataset(generate).create_tuple_iterator()
    next(iterator)
    assert not closed
    gc.disable()  # the last reference must be enough, without a lucky collection
    try:
        if how == "stop":
            iterator.stop()
        else:
            del iterator
        assert closed
    finally:
        gc.enable()


def test_a_stopped_iterator_gives_no_more_rows():
    iterator = numbers(3).create_tuple_iterator()
    iterator.stop()
    with pytest.raises(RuntimeError, match="stopped"):
        next(iterator)


def indexable(getitem):
    return type("Rows", (), {"__getitem__": getitem, "__len__": lambda _: 3})()


USER_CODE = {
    "source call": ds.GeneratorDataset,
    "getitem": lambda fail: ds.GeneratorDataset(indexable(fail)),
    "map": lambda fail: numbers(3).map(fail),
    "map under others": lambda fail: stream(3).map([abs, fail]).shuffle(2).batch(2).repeat(2),
    "batch size": lambda fail: numbers(3).batch(fail),
    "per_batch_map": lambda fail: numbers(3).batch(2, per_batch_map=fail),
}


@pytest.mark.parametrize("error_type", [ValueError, RuntimeError, IndexError, StopIteration])
@pytest.mark.parametrize("make", USER_CODE.values(), ids=USER_CODE)
def test_an_error_in_user_code_arrives_as_a_chained_runtime_error(make, error_type):
    original = error_type("Bad row")

    def fail(*_):
        raise original

    with pytest.raises(RuntimeError, match=f"{error_type.__name__}: Bad row") as caught:
        list(make(fail))
    assert caught.value.__cause__ is original


def test_the_rows_before_a_generators_error_are_delivered():
    iterator = iter(ds.GeneratorDataset(lambda: ((6 // n,) for n in (2, 1, 0))))
    assert firsts(iterator, 2) == [3, 6]
    with pytest.raises(RuntimeError, match=r"row 2: ZeroDivisionError: "):
        next(iterator)


def test_an_error_names_the_function_and_the_source_row_despite_shuffles():
    def reject_seven(a):
        return 1 // int(a - 7)

    with pytest.raises(RuntimeError, match=r"reject_seven.* row 7:"):
        list(numbers(20, shuffle=True).shuffle(3).map(reject_seven).batch(4))


def test_an_interrupt_passes_through_and_leaves_the_callers_generator_in_place():
    def interrupt(a):
        raise KeyboardInterrupt

    np.random.seed(0)
    with pytest.raises(KeyboardInterrupt):
        list(numbers(2).map(interrupt))
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_failed_iterator_skips_no_row_silently_and_can_go_back():
    divisors = iter([1, 0, 1, 1])
    iterator = numbers(3).map(lambda a: int(a) // next(divisors)).create_tuple_iterator()
    next(iterator)
    state = iterator.state_dict()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        next(iterator)

    for use in iterator.__next__, iterator.state_dict:
        with pytest.raises(RuntimeError, match="in the middle of a row"):
            use()
    iterator.load_state_dict(state)
    assert firsts(iterator) == [1, 2]


def test_an_iterator_publishes_its_start_epochs_and_deliveries():
    ds.config.set_seed(5)
    bus, seen = orchestra.EventBus(), []
    bus.subscribe(orchestra.Event, seen.append)
    iterator = numbers(3).batch(2).create_tuple_iterator(bus=bus)
    firsts(iterator)
    next(iterator)

    started, *rest = seen
    assert (type(started), started.seed, len(started.plan)) == (events.PipelineStarted, 5, 2)
    assert rest == [
        events.DataEpochBegan(index=0),
        events.BatchDelivered(first=0, count=2),
        events.BatchDelivered(first=2, count=1),
        events.DataEpochEnded(index=0),
        events.DataEpochBegan(index=1),
        events.BatchDelivered(first=3, count=2),
    ]

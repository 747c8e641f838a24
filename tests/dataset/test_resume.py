import json

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra.errors import NewerFormatError, ResumeError, UnstorableError
from tests.dataset.helpers import END, firsts, numbers, read, resumed, stored, stream
from tests.support.drawn_pipelines import parts

STATEFUL = [parts.ResetsAtItsEnd, parts.LoadsForNextIter]


def after(dataset, rows):
    iterator = dataset.create_tuple_iterator()
    firsts(iterator, rows)
    return iterator


def test_shuffled_batches_resume_from_every_step_of_three_epochs():
    dataset = numbers(10, shuffle=True).batch(2)
    unbroken, states, expected = dataset.create_dict_iterator(), [], []
    while expected.count(END) < 3:
        states.append(stored(unbroken))
        expected += read(unbroken, 1)

    assert len(expected) == 15 + 3
    for place, state in enumerate(states):
        iterator = dataset.create_dict_iterator(num_epochs=3)
        iterator.load_state_dict(state)
        assert read(iterator, len(expected) - place) == expected[place:]
        with pytest.raises(RuntimeError, match="beyond the specified number of epochs"):
            next(iterator)


def test_a_stream_through_a_parallel_map_resumes_after_the_delivered_row():
    dataset = stream(5000).map(lambda a: a, num_parallel_workers=2)
    assert firsts(resumed(dataset, after(dataset, 200)), 1) == [200]


@pytest.mark.parametrize("source", [numbers, stream])
def test_a_shuffle_buffer_resumes_with_its_rows(source):
    ds.config.set_seed(0)
    dataset = source(12).shuffle(5)
    iterator = dataset.create_tuple_iterator()
    assert firsts(iterator, 3) + firsts(resumed(dataset, iterator)) == firsts(dataset)


@pytest.mark.parametrize("source", [numbers(5, shuffle=True), stream(5).shuffle(3)])
def test_an_endless_pipeline_resumes(source):
    dataset = source.repeat().shuffle(4).batch(3)
    iterator = after(dataset, 11)
    assert firsts(resumed(dataset, iterator), 20) == firsts(iterator, 20)


def test_a_resumed_iterator_publishes_the_events_of_an_unbroken_one():
    def published(cut):
        bus, seen = orchestra.EventBus(), []
        bus.subscribe(orchestra.Event, seen.append)
        dataset = numbers(5, shuffle=True).shuffle(2).batch(2)
        first, second = (dataset.create_dict_iterator(bus=bus) for _ in range(2))
        read(first, cut)
        second.load_state_dict(stored(first))
        read(second, 8 - cut)
        return seen

    ds.config.set_seed(0)
    assert [published(cut) for cut in range(8)] == [published(8)] * 8


def test_a_shuffle_of_batches_resumes_after_a_streams_remainder_was_dropped():
    dataset = stream(5).batch(2, drop_remainder=True).shuffle(4)
    iterator = after(dataset, 1)
    assert firsts(resumed(dataset, iterator)) == firsts(iterator)


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_state_from_before_the_first_row_rewinds_a_stream_with_its_own_state(kind):
    iterator = ds.GeneratorDataset(kind(3)).create_tuple_iterator()
    state = stored(iterator)
    next(iterator)
    iterator.load_state_dict(state)
    assert firsts(iterator) == [1, 2, 3]


def test_a_stopped_iterator_still_gives_its_state():
    iterator = after(stream(4), 1)
    iterator.stop()
    assert firsts(resumed(stream(4), iterator)) == [1, 2, 3]


class Counted:
    """Counts the rows that are read from a source."""

    reads = 0

    def item(self, index):
        self.reads += 1
        return super().item(index)


def counted(kind, count):
    return type("Source", (Counted, kind), {})(count)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_billion_rows_are_resumed_near_their_end_without_reading_up_to_there(shuffle):
    source = counted(parts.Indexable, 10**9)
    dataset = ds.GeneratorDataset(source, shuffle=shuffle).batch(4)
    state = stored(after(dataset, 1))
    # Nobody can wait for an iterator to get there.
    reading = state["stages"]["input"]
    reading["offset"] = reading["input"]["offset"] = 10**9 - 6

    iterator = dataset.create_tuple_iterator()
    iterator.load_state_dict(state)
    assert list(map(len, firsts(iterator, 3))) == [4, 2]
    assert source.reads == 4 + 6


def test_a_shuffle_over_an_indexable_rereads_only_around_its_buffered_rows():
    source = counted(parts.Indexable, 10**9)
    dataset = ds.GeneratorDataset(source).shuffle(4).batch(1000)
    iterator = after(dataset, 10)
    source.reads = 0
    new = resumed(dataset, iterator)
    assert source.reads < 4 * 64
    assert firsts(new, 1) == firsts(iterator, 1)


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stream_with_its_own_state_is_not_read_again(kind):
    source = counted(kind, 100)
    iterator = after(ds.GeneratorDataset(kind(100)).shuffle(5), 50)
    new = resumed(ds.GeneratorDataset(source).shuffle(5), iterator)
    assert source.reads == 0
    assert firsts(new) == firsts(iterator)


def test_fast_forwarding_a_stream_skips_its_maps():
    mapped = []
    dataset = stream(500).map(lambda a: mapped.append(int(a)) or a).batch(100)
    iterator = after(dataset, 3)
    mapped.clear()
    next(resumed(dataset, iterator))
    assert mapped == list(range(300, 400))


@pytest.mark.parametrize("as_source", [lambda rows: rows, lambda rows: lambda: iter(rows)])
def test_a_state_holds_no_rows_that_can_be_read_again(as_source):
    dataset = ds.GeneratorDataset(as_source([(np.zeros(10_000),)] * 50)).map(abs).shuffle(20)
    assert len(json.dumps(stored(after(dataset, 5)))) < 2000


@pytest.mark.parametrize(
    "plan",
    [lambda rows: rows, lambda rows: rows.batch(2), lambda rows: rows.map(abs).shuffle(3)],
    ids=["bare", "batch", "shuffle"],
)
@pytest.mark.parametrize("rows", [range(1, 21), range(2)], ids=["shifted", "shorter"])
def test_a_changed_stream_is_a_resume_error(plan, rows):
    changed = ds.GeneratorDataset(lambda: ((row,) for row in rows), ["a"])
    with pytest.raises(ResumeError, match="Cannot resume the stream"):
        resumed(plan(changed), after(plan(stream(20)), 3))


@pytest.mark.parametrize("plan", [lambda rows: rows, lambda rows: rows.shuffle(3)])
@pytest.mark.parametrize("kinds", [(parts.Iterable, STATEFUL[0]), (STATEFUL[0], parts.Iterable)])
def test_a_stream_that_gained_or_lost_its_own_state_is_a_resume_error(plan, kinds):
    saved, current = (plan(ds.GeneratorDataset(kind(9))) for kind in kinds)
    with pytest.raises(ResumeError, match="Cannot resume the stream"):
        resumed(current, after(saved, 3))


@pytest.mark.parametrize(
    ("changed", "both_values"),
    [
        (numbers(11).shuffle(4).batch(2), "rows=10.*rows=11"),
        (numbers(10, shuffle=True).shuffle(4).batch(2), "shuffle=False.*shuffle=True"),
        (numbers(10).shuffle(5).batch(2), "buffer_size=4.*buffer_size=5"),
        (numbers(10).shuffle(4).batch(3), "batch_size=2.*batch_size=3"),
        (numbers(10).shuffle(4).batch(2, True), "drop_remainder=False.*drop_remainder=True"),
        (numbers(10).batch(2).shuffle(4), "shuffle > batch.*batch > shuffle"),
        (stream(10).shuffle(4).batch(2), "indexed.*stream"),
    ],
)
def test_a_changed_plan_is_refused_with_both_values(changed, both_values):
    with pytest.raises(ResumeError, match=both_values):
        resumed(changed, after(numbers(10).shuffle(4).batch(2), 1))


@pytest.mark.parametrize("state", [None, [], {}, {"version": 1}, {"epoch": 3}])
def test_something_else_than_a_state_is_refused_and_changes_nothing(state):
    iterator = after(numbers(3), 1)
    with pytest.raises(ResumeError, match="not an iterator's state"):
        iterator.load_state_dict(state)
    assert firsts(iterator) == [1, 2]


def test_a_state_in_a_newer_format_is_refused_by_name():
    with pytest.raises(NewerFormatError, match="format 99"):
        iter(numbers(3)).load_state_dict({"version": 99})


def test_a_streams_state_that_needs_a_pickle_is_refused_by_name():
    class Opaque(parts.ResetsAtItsEnd):
        def state_dict(self):
            return {"handle": object()}

    with pytest.raises(UnstorableError, match=r"Opaque.state_dict\(\)\['handle'\]"):
        after(ds.GeneratorDataset(Opaque(3)), 1).state_dict()

"""Operations that choose, combine or keep rows and columns."""

from collections import Counter

import numpy as np
import pytest

import orchestra.dataset as ds
from tests.dataset.helpers import first_items, firsts, numbers, resumed, stream, table
from tests.support.drawn_pipelines import parts


def others(count):
    return ds.NumpySlicesDataset(list(range(100, 100 + count)), ["a"], shuffle=False)


@pytest.mark.parametrize(
    ("apply", "expected"),
    [
        (lambda rows: rows.take(2), [0, 1]),
        (lambda rows: rows.take(0), []),
        (lambda rows: rows.take(9), [0, 1, 2, 3, 4]),
        (lambda rows: rows.take(-1), [0, 1, 2, 3, 4]),
        (lambda rows: rows.skip(3), [3, 4]),
        (lambda rows: rows.skip(9), []),
        (lambda rows: rows.take(2).repeat(2), [0, 1, 0, 1]),
        (lambda rows: rows.shard(2, 1), [1, 3]),
        (lambda rows: rows.shard(2, 0).shard(2, 0), [0, 4]),
        (lambda rows: rows.split([3, 2])[1], [3, 4]),
        (lambda rows: rows.split([0.4, 0.6])[0], [0, 1]),
        (lambda rows: rows + others(2), [0, 1, 2, 3, 4, 100, 101]),
        (lambda rows: ds.concat([others(1), rows.take(1), others(1)]), [100, 0, 100]),
        (lambda rows: ds.zip([rows, others(2).rename("a", "b")]), [0, 1]),
        (lambda rows: rows.zip(others(2).rename("a", "b").repeat()), [0, 1, 2, 3, 4]),
        (lambda rows: rows.map_batches(lambda a: a - a.min(), batch_size=2), [0, 1, 0, 1, 0]),
        (lambda rows: rows.batch(3).map_batches(lambda a: a[::-1]), [[2, 1, 0], [4, 3]]),
        (lambda rows: rows.cache().prefetch(), [0, 1, 2, 3, 4]),
        (lambda rows: rows.repeat().take(7), [0, 1, 2, 3, 4, 0, 1]),
        (lambda rows: rows.take(0).repeat().take(7), []),
    ],
)
def test_an_operation_gives_its_rows_and_knows_their_number(apply, expected):
    assert firsts(apply(numbers(5))) == firsts(apply(stream(5))) == expected
    assert len(apply(numbers(5))) == len(expected)


@pytest.mark.parametrize(
    ("apply", "size"),
    [
        (lambda rows: rows.filter(lambda a: a > 1), 3),
        (lambda rows: rows.map(abs, on_error="skip"), 5),
        (lambda rows: rows.batch(2).pack(2), 2),
        (lambda rows: rows.batch(2).bucket_batch_by_length("a", [2], [2, 2]), 2),
    ],
)
def test_a_size_that_depends_on_the_rows_has_to_be_counted(apply, size):
    with pytest.raises(TypeError, match="get_dataset_size"):
        len(apply(numbers(5)))
    assert apply(numbers(5)).get_dataset_size() == size


@pytest.mark.parametrize(
    ("apply", "error", "text"),
    [
        (lambda rows: rows.filter(3), TypeError, "predicate"),
        (lambda rows: rows.take(-2), ValueError, "count"),
        (lambda rows: rows.take(1.5), TypeError, "count"),
        (lambda rows: rows.skip(-1), ValueError, "count"),
        (lambda rows: rows.shard(0, 0), ValueError, "num_shards"),
        (lambda rows: rows.shard(2, 2), ValueError, "index"),
        (lambda rows: rows.split(0.5), TypeError, "sizes"),
        (lambda rows: rows.split([0.5, 0.4]), ValueError, "add up to 1"),
        (lambda rows: rows.split([2, 2]), ValueError, "there are 5 rows"),
        (lambda rows: rows.split([5, 0]), ValueError, r"sizes\[1\]"),
        (lambda rows: rows.split([0.99, 0.01]), ValueError, "leaves a part empty"),
        (
            lambda rows: rows.shuffle(2).batch(1).split([3, 2]),
            ValueError,
            "straight after the source",
        ),
        (lambda rows: rows.concat([1]), TypeError, "Only datasets"),
        (lambda rows: ds.zip([]), TypeError, "list of datasets"),
        (lambda rows: rows.mix(rows, [1]), ValueError, "2 datasets, but 1 weights"),
        (lambda rows: rows.mix(rows, [1, -1]), ValueError, r"weights\[1\]"),
        (lambda rows: rows.mix(rows, until="last"), ValueError, "until"),
        (lambda rows: rows.project([]), ValueError, "columns"),
        (lambda rows: rows.rename(["a"], ["b", "c"]), ValueError, "numbers differ"),
        (lambda rows: rows.repeat().cache(), ValueError, "before repeat"),
        (lambda rows: rows.prefetch(0), ValueError, "buffer_size"),
        (lambda rows: rows.map(abs, on_error="ignore"), ValueError, "on_error"),
        (lambda rows: rows.map_batches(abs, batch_size=0), ValueError, "batch_size"),
        (lambda rows: rows.padded_batch(2, [0]), TypeError, "pad_values"),
        (lambda rows: rows.bucket_batch_by_length("a", [3, 2], [1, 1, 1]), ValueError, "rise"),
        (lambda rows: rows.bucket_batch_by_length("a", [2], [1]), ValueError, "one more"),
        (lambda rows: rows.pack(0), ValueError, "length"),
    ],
)
def test_a_bad_argument_is_refused_at_once(apply, error, text):
    with pytest.raises(error, match=text):
        apply(numbers(5))


@pytest.mark.parametrize(
    ("apply", "text"),
    [
        (lambda rows: rows.project("z"), r"project asks for the column 'z', but its input has"),
        (lambda rows: rows.rename("z", "y"), "rename asks for the column 'z'"),
        (lambda rows: rows.rename("a", "b"), "two columns one name"),
        (lambda rows: rows.zip(rows), r"zip 1 would give two columns one name.*rename\(\)"),
        (lambda rows: rows + numbers(1), "concat 1 needs the same columns"),
        (lambda rows: rows.mix(numbers(1)), "mix 1 needs the same columns"),
        (lambda rows: rows.filter(lambda a: None), "filter 1 .* at row 0: .* returned None"),
        (lambda rows: rows.map_batches(lambda a: a[:1]), "as many rows as it gets, which was 2"),
        (lambda rows: rows.pack(2), "pack 1 needs columns that are sequences.* At row 0"),
    ],
)
def test_rows_that_do_not_fit_an_operation_are_an_error_that_says_why(apply, text):
    with pytest.raises(RuntimeError, match=text):
        firsts(apply(table()))


@pytest.mark.parametrize(
    "arguments", [(lambda a: a == 2,), (lambda a, b, c: c == 200,), (lambda b: b == 20, "b")]
)
def test_a_predicate_gets_the_named_columns_or_all_that_it_can_take(arguments):
    assert firsts(table().filter(*arguments)) == [2]


def test_project_orders_columns_and_rename_keeps_their_places():
    assert first_items(table().project(["c", "a"])) == [("c", 100), ("a", 1)]
    assert first_items(table().rename({"a": "b", "b": "a"})) == [("b", 1), ("a", 10), ("c", 100)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(20, shuffle=True),
        lambda: numbers(20).shuffle(8).map(abs),
        lambda: stream(20).shuffle(8),
        lambda: numbers(10, shuffle=True) + others(10),
    ],
)
def test_the_parts_of_a_split_hold_the_same_rows_in_every_epoch_and_under_every_seed(make):
    def members(seed):
        ds.config.set_seed(seed)
        iterators = [part.create_tuple_iterator() for part in make().split([0.7, 0.3])]
        return [[sorted(firsts(iterator)) for iterator in iterators] for _ in range(3)]

    train, held_out = members(1)[0]
    assert members(1) == members(2) == [[train, held_out]] * 3
    assert (len(train), sorted(train + held_out)) == (14, sorted(firsts(make())))


def test_counting_leaves_a_stream_that_keeps_its_place_where_it_was():
    dataset = ds.GeneratorDataset(parts.ResetsAtItsEnd(9), parts.COLUMNS, num_samples=4)
    assert dataset.get_dataset_size() == 4
    unread = iter(dataset.project("id"))
    assert firsts(resumed(dataset.project("id"), unread)) == [0, 1, 2, 3]
    assert firsts(unread) == [0, 1, 2, 3]


@pytest.mark.parametrize("shuffled", [numbers(10, shuffle=True), stream(10).shuffle(4)])
def test_take_and_skip_after_a_shuffle_warn_that_rows_leak(shuffled, warnings_logged):
    shuffled.take(8), shuffled.skip(8)
    [warning] = warnings_logged()
    assert "leak" in warning
    assert "split()" in warning


def test_take_and_skip_in_a_fixed_order_do_not_warn(warnings_logged):
    numbers(10).skip(8).shuffle(2), numbers(10, shuffle=True).cache().skip(8)
    assert warnings_logged() == []


def test_shuffled_shards_need_a_seed_and_then_cover_the_rows_once(warnings_logged):
    shards = [numbers(20, shuffle=True).shard(3, index) for index in range(3)]
    iter(shards[0])
    ds.config.set_seed(4)
    assert sorted(row for shard in shards for row in firsts(shard)) == list(range(20))
    assert ["overlap" in warning for warning in warnings_logged()] == [True]


def test_a_mix_follows_its_weights_and_ends_as_told():
    ds.config.set_seed(0)
    endless = ds.mix([numbers(1).repeat(), others(1).repeat()], [3, 1])
    assert Counter(firsts(endless, 2000))[100] == pytest.approx(500, abs=80)
    assert sorted(firsts(numbers(50).mix(others(2)))) == [*range(50), 100, 101]
    assert len(firsts(numbers(50).mix(others(2), until="first"))) < 25


def test_a_cache_makes_each_row_once_for_all_epochs_and_iterators():
    made = []
    cached = numbers(4).map(lambda a: made.append(int(a)) or a).cache()
    in_place = cached.map(lambda a: np.add(a, 1, out=a)).repeat(2)
    assert firsts(in_place) == firsts(in_place) == [1, 2, 3, 4] * 2
    assert made == [0, 1, 2, 3]


def test_a_cache_gives_a_pipeline_the_same_rows_whichever_other_one_has_filled_it():
    def noisy(cached):
        return firsts(cached.map(lambda a, *, rng: rng.random()))

    ds.config.set_seed(0)
    shared = numbers(3).cache()
    firsts(others(2) + shared)
    assert noisy(shared) == noisy(numbers(3).cache())


def test_a_half_filled_cache_rewinds_a_stream_that_keeps_its_place():
    dataset = ds.GeneratorDataset(parts.ResetsAtItsEnd(5), parts.COLUMNS).project("id").cache()
    with iter(dataset) as iterator:
        firsts(iterator, 2)
    assert firsts(resumed(dataset, iterator)) == [2, 3, 4]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (numbers(8).batch(2), ["Rows in an epoch: 4", "one gather", "seeks in constant time"]),
        (stream(8).shuffle(5), ["not known without reading", "its 5 buffered rows", "pass again"]),
        (numbers(8).repeat(), ["Rows in an epoch: endless"]),
        (numbers(8).map(abs).prefetch(), ["map(abs)", "no thread"]),
        (
            numbers(8).map(abs, None, None, 2).map(round, None, None, 2).prefetch(3),
            ["2 processes, fused with the stage before it", "3 rows ahead"],
        ),
        (numbers(8).map(abs, None, None, 3, python_multiprocessing=False), ["3 threads"]),
        (numbers(8) + stream(1), ["input 2 of the concat:\n    stream("]),
    ],
)
def test_explain_tells_the_size_the_fusions_the_placement_and_the_cost(dataset, expected, capsys):
    dataset.explain()
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []

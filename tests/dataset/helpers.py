"""Short ways to make and to read pipelines."""

import json
from itertools import islice

import orchestra.dataset as ds

END = "end of epoch"


def numbers(count, shuffle=False):
    """Return the rows 0 to *count* - 1, in the column `a`."""
    return ds.NumpySlicesDataset(list(range(count)), ["a"], shuffle=shuffle)


def stream(count):
    """Like `numbers`, from a generator function."""
    return ds.GeneratorDataset(lambda: ((index,) for index in range(count)), ["a"])


def table():
    return ds.NumpySlicesDataset({"a": [1, 2], "b": [10, 20], "c": [100, 200]}, shuffle=False)


def firsts(rows, limit=None):
    """Return the first column of one epoch of a dataset or a tuple iterator, as lists."""
    return [row[0].tolist() for row in islice(rows, limit)]


def listed(row):
    return {name: value.tolist() for name, value in row.items()}


def first_items(dataset):
    """Return the first row's names and values, in column order."""
    return list(listed(next(dataset.create_dict_iterator())).items())


def read(iterator, count):
    """Ask a dict iterator *count* times. The end of an epoch is an answer too."""
    answers = (next(iterator, END) for _ in range(count))
    return [answer if answer is END else listed(answer) for answer in answers]


def stored(iterator):
    """Return the iterator's state as a checkpoint would give it back."""
    return json.loads(json.dumps(iterator.state_dict(), allow_nan=False))


def resumed(dataset, iterator):
    """Return a new tuple iterator over *dataset*, at the place of *iterator*."""
    new = dataset.create_tuple_iterator()
    new.load_state_dict(stored(iterator))
    return new

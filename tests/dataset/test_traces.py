"""Replays cases that were recorded from MindSpore."""

import json
from pathlib import Path

import numpy as np
import pytest

import orchestra.dataset as ds

_LINES = (Path(__file__).parents[1] / "data" / "dataset_traces.jsonl").read_text().splitlines()
CASES = [case for case in map(json.loads, _LINES) if "output" in case["expect"]]


def stamp(first, *rest):
    *others, info = rest
    mark = 100 * info.get_batch_num() + 10_000 * info.get_epoch_num()
    return ([value + mark for value in first], *([-value for value in each] for each in others))


def batch_size(size):
    if isinstance(size, int):
        return size
    return lambda info: eval(size, {"b": info.get_batch_num(), "e": info.get_epoch_num()})


def applied(dataset, op):
    if op["op"] == "repeat":
        return dataset.repeat(op["count"])
    if op["op"] == "map":
        return dataset.map(lambda x: x)
    stamping = {"per_batch_map": stamp, "input_columns": op["stamp"]} if "stamp" in op else {}
    return dataset.batch(batch_size(op["size"]), op["drop"], **stamping)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_output_is_the_recorded_one(case):
    def generate():
        for row in range(case["rows"]):
            yield tuple(np.array([row + 50 * column]) for column in range(len(case["columns"])))

    dataset = ds.GeneratorDataset(generate, case["columns"])
    for op in case["ops"]:
        dataset = applied(dataset, op)
    iterator = dataset.create_dict_iterator(num_epochs=case["epochs"])

    output = [
        [[row[name].tolist() for name in case["columns"]] for row in iterator]
        for _ in range(case["epochs"])
    ]
    assert output == case["expect"]["output"]

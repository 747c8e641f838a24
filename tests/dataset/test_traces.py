"""Replays cases that were recorded from MindSpore."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from orchestra import hapi

_LINES = (Path(__file__).parents[1] / "data" / "dataset_traces.jsonl").read_text().splitlines()
CASES = list(map(json.loads, _LINES))


def cases_that_expect(key):
    chosen = [case for case in CASES if key in case["expect"]]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def test_every_case_is_of_one_of_the_three_kinds():
    kinds = [{"output", "counts", "error"} & case["expect"].keys() for case in CASES]
    assert set(map(len, kinds)) == {1}


def stamp(first, *rest):
    *others, info = rest
    mark = 100 * info.get_batch_num() + 10_000 * info.get_epoch_num()
    return ([value + mark for value in first], *([-value for value in each] for each in others))


def batch_size(size):
    if isinstance(size, int):
        return size
    return lambda info: eval(size, {"b": info.get_batch_num(), "e": info.get_epoch_num()})


def applied(dataset, op, callbacks):
    if op["op"] == "repeat":
        return dataset.repeat(op["count"])
    if op["op"] == "map":
        return dataset.map(lambda x: x, callbacks=callbacks(op))
    stamping = {"per_batch_map": stamp, "input_columns": op["stamp"]} if "stamp" in op else {}
    return dataset.batch(batch_size(op["size"]), op["drop"], **stamping)


def built(case, callbacks=lambda op: None):
    def generate():
        for row in range(case["rows"]):
            yield tuple(np.array([row + 50 * column]) for column in range(len(case["columns"])))

    dataset = ds.GeneratorDataset(generate, case["columns"])
    for op in case["ops"]:
        dataset = applied(dataset, op, callbacks)
    return dataset


@cases_that_expect("output")
def test_the_output_is_the_recorded_one(case):
    dataset = built(case)
    iterator = dataset.create_dict_iterator(num_epochs=case["epochs"])

    output = [
        [[row[name].tolist() for name in case["columns"]] for row in iterator]
        for _ in range(case["epochs"])
    ]
    assert output == case["expect"]["output"]


@cases_that_expect("counts")
def test_the_hooks_are_the_recorded_ones(case):
    events = []

    def callback(seen, index, step_size, hooks):
        def hook(name):
            return lambda self, context: seen.append([index, name, *context])

        return type("Recorder", (ds.DSCallback,), {f"ds_{h}": hook(h) for h in hooks})(step_size)

    def callbacks(op):
        events.extend([[]] if "callbacks" in op else [])
        return [callback(events[-1], i, **each) for i, each in enumerate(op.get("callbacks", []))]

    iterator = built(case, callbacks).create_dict_iterator(num_epochs=case["epochs"])
    counts = [sum(1 for _ in iterator) for _ in range(case["epochs"])]
    assert {"counts": counts, "events": events} == case["expect"]


@pytest.mark.parametrize("sink", [False, True])
@cases_that_expect("error")
def test_waits_interleave_with_training_as_recorded(case, sink):
    events, waited = [], []

    class First(torch.nn.Module):
        def forward(self, x, y):
            return x

    def hook(name):
        def record(self, train_context, data_context=None):
            place = data_context or train_context.original_args()
            events.append([name, place.cur_epoch_num, place.cur_step_num])

        return record

    def callbacks(op):
        hooks = {name: hook(name) for name in op["waited"]["hooks"]}
        waited.append(type("Waited", (ds.WaitedDSCallback,), hooks)(op["waited"]["step_size"]))
        return waited

    hooks = {name: hook(name) for name in ("step_end", "epoch_end")}
    watcher = type("Watcher", (hapi.RunCallback,), hooks)()
    ds.config.set_callback_timeout(case["timeout"])
    data, error = built(case, callbacks), case["expect"]["error"]
    with pytest.raises(RuntimeError, match=re.escape(error)) if error else nullcontext():
        hapi.Model(First()).train(case["epochs"], data, [watcher, *waited], sink)
    assert events == case["expect"]["events"]

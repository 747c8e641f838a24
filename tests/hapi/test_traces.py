"""Replays cases that were recorded from Paddle."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestra import hapi

_LINES = (Path(__file__).parents[1] / "data" / "hapi_traces.jsonl").read_text().splitlines()


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + 0 * self.weight


class Seen:
    def name(self):
        return "seen"

    def reset(self):
        self.rows = 0

    def update(self, outputs, labels):
        self.rows += len(labels)

    def accumulate(self):
        return self.rows


class Recorder(hapi.Callback):
    def __init__(self, stop_after):
        self.events, self.stop_after = [], stop_after

    def record(self, hook, *arguments):
        *number, logs = arguments
        entry = [hook, *number]
        if hook in ("eval_begin", "test_begin"):
            entry.append({"steps": logs["steps"]})
        elif hook.endswith("end") and hook != "train_end":
            entry.append({key: logs[key] for key in ("batch_size", "loss", "seen") if key in logs})
        self.events.append(entry)
        if entry[:2] == ["epoch_end", self.stop_after]:
            self.model.stop_training = True


for _name in [name for name in dir(hapi.Callback) if name.startswith("on_")]:
    setattr(Recorder, _name, lambda self, *given, hook=_name[3:]: self.record(hook, *given))


def rows(count):
    return [(np.float32([index]), np.float32([index])) for index in range(count)]


def lines_of(output):
    output = re.sub(r" - ETA: \S+| - \d+[mu]?s/step|\x08", "", output)
    return [line.rstrip() for line in re.split("[\r\n]", output) if line.strip()]


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("case", list(map(json.loads, _LINES)), ids=lambda case: case["id"])
def test_a_call_does_what_was_recorded(case, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    model, recorder = hapi.Model(Echo()), Recorder(case.get("stop_after"))
    model.prepare(
        torch.optim.SGD(model.network.parameters(), lr=0.1),
        lambda outputs, labels: labels.mean() + 0 * outputs.sum(),
        Seen() if case.get("metric") else None,
    )
    keywords = dict(case["kwargs"])
    if case["call"] == "fit":
        keywords.update(shuffle=False, eval_data=rows(case["eval_rows"]) or None)
        keywords.update(save_dir="DIR" if case.get("save") else None)

    result = getattr(model, case["call"])(rows(case["rows"]), callbacks=[recorder], **keywords)

    found = {
        "events": recorder.events,
        "params": {key: recorder.params[key] for key in ("epochs", "steps", "verbose", "metrics")},
        "stdout": lines_of(capsys.readouterr().out),
        "saved": sorted({path.stem for path in Path("DIR").glob("*")}),
        "result": as_lists(result),
    }
    assert {key: found[key] for key in case["expect"]} == case["expect"]

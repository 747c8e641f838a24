"""Reads back what each tracker wrote, as `{tag: [(step, value), ...]}` with nothing merged."""

import csv
import json
import struct
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from orchestra import Run

FILES = ["csv", "tensorboard"]
SERVICES = ["mlflow", "wandb"]
ALL = FILES + SERVICES


def csv_table(folder="run"):
    with Path(folder, "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def read_csv(folder="run"):
    header, *rows = csv_table(folder)
    series = defaultdict(list)
    for step, *cells in rows:
        for tag, cell in zip(header[1:], cells, strict=True):
            if cell:
                value = cell
                with suppress(ValueError):
                    value = float(cell)
                series[tag].append((int(step), value))
    return dict(series)


def accumulator(folder="run"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(Path(folder, "runs")), {"scalars": 0, "tensors": 0})


def read_tensorboard(folder="run"):
    events = accumulator(folder).Reload()
    series = {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    for tag in events.Tags()["tensors"]:
        series[tag] = [(e.step, e.tensor_proto.string_val[0].decode()) for e in events.Tensors(tag)]
    return series


def mlflow_client(folder="run"):
    from mlflow import MlflowClient
    from sqlalchemy import URL

    path = Path(folder, "mlflow.db").absolute()
    assert path.is_file()
    return MlflowClient(URL.create("sqlite", database=str(path)).render_as_string())


def mlflow_runs(folder="run"):
    """Oldest first."""
    client = mlflow_client(folder)
    return client.search_runs([each.experiment_id for each in client.search_experiments()])[::-1]


def read_mlflow(folder="run", run=None):
    if run is None:
        [run] = mlflow_runs(folder)
    history = mlflow_client(folder).get_metric_history
    return {
        tag: sorted((each.step, each.value) for each in history(run.info.run_id, tag))
        for tag in run.data.metrics
    }


def wandb_records(folder="run", run_id="*", which=slice(None)):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.finish()
    paths = Path(folder).glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    for path in sorted(paths, key=_folder_name)[which]:
        data, at, record = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            size, kind = struct.unpack_from("<HB", data, at + 4)
            record += data[at + 7 : at + 7 + size]
            at += 7 + size
            if kind in (1, 4) and at <= len(data):
                yield Record.FromString(record)
                record = b""


def _folder_name(path):
    return str(path.parent)


def wandb_ids(folder="run"):
    return {each.run.run_id for each in wandb_records(folder) if each.HasField("run")}


def read_wandb(folder="run", run_id=None):
    """Read the run's newest folder alone, which is the one to sync."""
    if run_id is None:
        [run_id] = wandb_ids(folder)
    series = defaultdict(list)
    for record in wandb_records(folder, run_id, slice(-1, None)):
        row = {e.key or e.nested_key[0]: json.loads(e.value_json) for e in record.history.item}
        if (step := row.pop("train/global_step", None)) is not None:
            for tag in (tag for tag in row if not tag.startswith("_")):
                series[tag].append((step, row[tag]))
    return dict(series)


def read(tracker, folder="run"):
    return globals()[f"read_{tracker}"](folder)


def journaled(key, folder="run"):
    """Return the journal's values of *key*, to compare with floats of TensorBoard's precision."""
    logs = [log for log in Run(folder).metrics() if key in log]
    assert logs
    return [(log["step"], pytest.approx(log[key], rel=1e-6)) for log in logs]


def steps(points):
    return [step for step, _ in points]

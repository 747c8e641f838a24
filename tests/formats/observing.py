"""What a release makes of a run folder, as JSON data: stored once, and compared ever after."""

import hashlib
import json
from importlib import import_module
from pathlib import Path

import attrs

from orchestra import Run, events
from orchestra.checkpoint import _manifest
from orchestra.dataset import _executor
from orchestra.journal import _lines

SUMS = "SHA256SUMS"


def train(job, *callbacks):
    weights = import_module(f"tests.formats.jobs.{job}").train(*callbacks)
    return {name: array.tolist() for name, array in weights.items()}


def opened(folder):
    run = Run(folder)
    return {
        "events": _events(run.events(operational=True)),
        "abandoned": _events(run.abandoned_events()),
        "metrics": _plain(run.metrics()),
        **_outcome(run),
    }


def finished(folder, weights):
    run = Run(folder)
    return {"events": _events(run.events()), **_outcome(run), "weights": weights}


def formats():
    return {
        "journal": _lines.FORMAT_VERSION,
        "checkpoint": _manifest.FORMAT_VERSION,
        "iterator": _executor._STATE_VERSION,
    }


def event_classes():
    found = (getattr(events, name) for name in events.__all__)
    return {cls.kind: cls for cls in found if isinstance(getattr(cls, "kind", None), str)}


def sums(folder):
    """Return what `sha256sum` prints for the files below *folder* that no other list has."""
    added = tuple(f"{path.parent.name}/" for path in folder.glob(f"*/{SUMS}"))
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    return "".join(
        f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n"
        for name in names
        if name != SUMS and not name.startswith(added)
    )


def _outcome(run):
    state = run.state()
    best = state.best_model_checkpoint
    steps = range(1, state.global_step + 1)
    return {
        "state": _plain({**vars(state), "best_model_checkpoint": best and Path(best).name}),
        "rows": [[_row(row) for row in run.rows(step)] for step in steps],
    }


def _row(row):
    return [row.source, row.file and Path(row.file).name, int(row)]


def _events(found):
    return _plain([{"kind": event.kind, **_fields(event)} for event in found])


def _fields(event):
    fields = event.fields if isinstance(event, events.UnknownEvent) else attrs.asdict(event)
    if isinstance(event, events.RowSkipped):  # it may name a file, by its absolute path
        return {**fields, "row": Path(event.row).name}
    return fields


def _plain(value):
    return json.loads(json.dumps(value))

"""The tracker "wandb"."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestra.integrations._points import Rows
from orchestra.integrations._sent import SentPoints
from orchestra.integrations._tracker import Tracker

STEP_TAG = "train/global_step"
_SPELLED_OUT = ("NaN", "Infinity", "-Infinity")


class _Target(NamedTuple):
    run: Any
    is_own: bool
    sent: SentPoints


class WandbTracker(Tracker):
    """Logs to the W&B run that the user has started, or else to one with the journal's id.

    The run stays open after training, as with Transformers, and W&B finishes it at exit.
    """

    _is_service = True
    # A process has one `wandb.run`, which outlives the Trainer that started it.
    _latest: _Target | None = None

    def __init__(self) -> None:
        super().__init__()
        self._wandb = self._require("wandb", extra="wandb")

    def _open(self) -> None:
        self._target = WandbTracker._latest = self._choose_target()
        run = self._target.run
        arguments = self._run.arguments()
        if not self._target.is_own:
            arguments = {name: v for name, v in arguments.items() if name not in run.config}
        run.config.update(arguments, allow_val_change=True)
        # W&B's own step can only rise, and others who log to the run move it too.
        run.define_metric(STEP_TAG)
        for pattern in ("train/*", "eval/*", "test/*", "revised-*"):
            run.define_metric(pattern, step_metric=STEP_TAG)
        self._send(self._run.rows())

    def _add(self, rows: Rows) -> None:
        if self._wandb.run is self._target.run:
            self._send(rows)
        else:
            self._open()  # the user or another Trainer has finished it

    def _send(self, rows: Rows) -> None:
        for step, row in rows.items():
            shown = {tag: value for tag, value in row.items() if tag != STEP_TAG}
            if new := self._target.sent.take_new(step, shown):
                self._target.run.log({**new, STEP_TAG: step})

    def _choose_target(self) -> _Target:
        active, latest = self._wandb.run, WandbTracker._latest
        if latest and latest.run is active:
            if not latest.is_own:
                return latest
            active.finish()
            active = None
        run = self._start() if active is None else active
        sent = SentPoints("W&B")
        for row in earlier_rows(run):
            if isinstance(step := row.get(STEP_TAG), int | float):
                for tag, value in row.items():
                    if value is not None:
                        sent.note(tag, int(step), value)
        return _Target(run, active is None, sent)

    def _start(self) -> Any:
        folder = self._run.folder
        defaults = {
            "WANDB_DIR": ("dir", str(folder)),
            "WANDB_RUN_ID": ("id", self._run.id),
            "WANDB_PROJECT": ("project", "orchestra"),
            "WANDB_NAME": ("name", folder.name),
            "WANDB_RESUME": ("resume", "allow"),
        }
        settings = dict(pair for name, pair in defaults.items() if not os.environ.get(name))
        if os.environ.get("WANDB_RESUME_FROM") or os.environ.get("WANDB_FORK_FROM"):
            settings.pop("resume", None)  # W&B takes only one of the three
        elif self._wandb.setup().settings.mode in ("offline", "dryrun"):
            settings.pop("resume", None)  # or a sync would append what the run has already
        if self._run.args.run_name:
            settings["name"] = self._run.args.run_name
        return self._wandb.init(**settings)


def earlier_rows(run: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows that the server has of a run.

    An offline run has none. Syncing one folder replaces another's rows, so each gets them all.
    """
    if not (run.disabled or run.offline) and run.resumed:
        import wandb

        for row in wandb.Api().run(run.path).scan_history():
            yield {key: float(v) if v in _SPELLED_OUT else v for key, v in row.items()}

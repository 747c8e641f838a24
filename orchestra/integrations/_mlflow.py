"""The tracker "mlflow"."""

import math
import os
import re
import sys
import time

from orchestra.integrations._mlflow_store import local_client
from orchestra.integrations._points import Rows
from orchestra.integrations._sent import SentPoints
from orchestra.integrations._tracker import Tracker

RUN_TAG = "orchestra.run_id"
_LONGEST_NAME = 230  # MLflow's 250, less room for the prefix of a revision
_LONGEST_PARAM = 6000


class MLflowTracker(Tracker):
    """Logs numbers as metrics and the arguments as params, in one MLflow run for all attempts.

    It uses a client of its own, so MLflow's active run and tracking URI stay as they are.
    """

    _is_service = True

    def __init__(self) -> None:
        super().__init__()
        # Its telemetry draws from `random` on a thread, at a moment that the network decides.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = self._require("mlflow", extra="mlflow")
        if self._is_local():
            self._require("sqlalchemy", extra="mlflow")
            self._require("alembic", extra="mlflow")

    def _open(self) -> None:
        local = self._is_local()
        self._client = local_client(self._run.folder) if local else self._mlflow.MlflowClient()
        users = self._users_run()
        self._id, self._is_own = users or self._own_run(), not users
        held = self._client.get_run(self._id).data
        self._sent = SentPoints("MLflow")
        for name in held.metrics:
            for metric in self._client.get_metric_history(self._id, name):
                self._sent.note(name, metric.step, _as_stored(metric.value))
        self._log_arguments(held.params, held.tags)
        self._add(self._run.rows())

    def _add(self, rows: Rows) -> None:
        now, metrics = int(time.time() * 1000), []
        for step, row in rows.items():
            numbers = {
                _name(tag): _as_stored(v) for tag, v in row.items() if not isinstance(v, str)
            }
            for name, value in self._sent.take_new(step, {**numbers}).items():
                metrics.append(self._mlflow.entities.Metric(name, value, now, step))
        if metrics:
            self._client.log_batch(self._id, metrics, synchronous=True)

    def _end(self) -> None:
        if self._is_own:
            self._client.set_terminated(self._id)

    def _is_local(self) -> bool:
        return not (self._mlflow.is_tracking_uri_set() or self._users_run())

    def _users_run(self) -> str | None:
        active = self._mlflow.active_run()
        return active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")

    def _own_run(self) -> str:
        client, name, experiment = self._client, self._run.args.run_name, self._experiment()
        if found := client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{self._run.id}'"):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING", name=name)
        else:
            tags = {RUN_TAG: self._run.id}
            run = client.create_run(experiment, tags=tags, run_name=name or self._run.folder.name)
        return str(run.info.run_id)

    def _experiment(self) -> str:
        # `mlflow.set_experiment` sets the id, which means nothing in a store of our own.
        if (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")) and not self._is_local():
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except self._mlflow.MlflowException:
                # Another job of a sweep may have been faster.
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return str(found.experiment_id)

    def _log_arguments(self, params: dict[str, str], tags: dict[str, str]) -> None:
        """A param can never change, so a later value becomes a tag."""
        entities, new, changed = self._mlflow.entities, [], []
        for argument, value in self._run.arguments().items():
            name, text = _name(argument), str(value)[:_LONGEST_PARAM]
            if name not in params:
                new.append(entities.Param(name, text))
            elif text != tags.get(f"changed.{name}", params[name]):
                changed.append(entities.RunTag(f"changed.{name}", text))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)


def _name(tag: str) -> str:
    """Replace what MLflow refuses: most punctuation, and what a path would normalise away."""
    parts = re.sub(r"[^\w/.\- :]", "_", tag[:_LONGEST_NAME]).split("/")
    return "/".join("_" if part in ("", ".", "..") else part for part in parts)


def _as_stored(value: float) -> float:
    """MLflow's SQL stores keep an infinity as the largest float."""
    return math.copysign(sys.float_info.max, value) if math.isinf(value) else float(value)

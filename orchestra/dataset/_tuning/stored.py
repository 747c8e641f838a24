"""One pipeline's entry in the autotune file."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestra.dataset._tuning import tuning_file
from orchestra.dataset._tuning.proposals import Proposal
from orchestra.dataset._tuning.worker_settings import Buffer, WorkerSettings
from orchestra.support import logger

_SETTINGS = ("workers", "chunk_rows", "depth")


class StoredTuning:
    def __init__(self, path: Path, pipeline: str) -> None:
        self._path = path
        self._pipeline = pipeline
        self._entry = tuning_file.read(path).get(pipeline)
        self._has_warned = False

    def proposals(
        self, stages: Sequence[WorkerSettings | Buffer], cores: float
    ) -> Iterator[tuple[WorkerSettings | Buffer, Proposal]]:
        if self._entry is None:
            return
        scale = min(1.0, cores / self._entry["cores"])
        for stage in stages:
            saved = dict(self._entry["stages"].get(stage.title, {}))
            if isinstance(stage, WorkerSettings) and "workers" in saved:
                saved["workers"] = max(stage.least_workers, math.ceil(saved["workers"] * scale))
            for name in _SETTINGS:
                if name in saved and hasattr(stage, name):
                    yield stage, Proposal(name, saved[name], "an earlier run saved it")

    def save(self, stages: Sequence[WorkerSettings | Buffer], cores: float) -> None:
        settings = {
            stage.title: {
                name: value
                for name in _SETTINGS
                if (value := getattr(stage, name, None)) is not None
            }
            for stage in stages
        }
        entry = {"cores": cores, "stages": settings}
        try:
            tuning_file.write(self._path, {**tuning_file.read(self._path), self._pipeline: entry})
        except (OSError, ValueError) as error:
            if not self._has_warned:  # only speed is at stake, so the run goes on
                self._has_warned = True
                logger.warning(f"Cannot save autotune's results to {self._path}: {error}")

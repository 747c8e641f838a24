"""Autotune at its worst: it changes stage at random, after every delivered row."""

import random
from contextlib import contextmanager
from unittest import mock

import orchestra.dataset as ds
from tests.support.dataset_internals import Proposal, tuner


@contextmanager
def restless_autotune(seed):
    """Only the decisions are replaced. The engine applies them as it does real ones."""
    choose = random.Random(seed)

    def review(self, stages, buffers):
        for stage in stages:
            if choose.random() < 0.4:
                workers = choose.randint(stage.least_workers, 2)
                self._apply(stage, Proposal("workers", workers, "drawn"))
            self._apply(stage, Proposal("chunk_rows", choose.choice([1, 2, 5, 100]), "drawn"))
        for stage in [*stages, *buffers]:
            self._apply(stage, Proposal("depth", choose.randint(1, 4), "drawn"))

    with mock.patch.object(tuner.Tuner, "_review", review), mock.patch.dict(ds.config._settings):
        ds.config.set_enable_autotune(True)
        ds.config.set_autotune_interval(1)
        yield

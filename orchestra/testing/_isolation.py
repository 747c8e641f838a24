"""Keeps the many runs of a check from showing, or from leaving a mark on the process."""

import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from orchestra.dataset import config
from orchestra.rng import global_rng
from orchestra.support import import_actions


@contextmanager
def isolated() -> Iterator[None]:
    with _silenced(), _keeping_seeds_and_settings():
        config.set_enable_autotune(False)  # it would choose the workers, and write its file
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    disabled, sink = logging.root.manager.disable, io.StringIO()
    with redirect_stdout(sink), redirect_stderr(sink), warnings.catch_warnings():
        # A killed run never gets to close its files.
        warnings.simplefilter("ignore", ResourceWarning)
        logging.disable()
        try:
            yield
        finally:
            gc.collect()
            logging.disable(disabled)


@contextmanager
def _keeping_seeds_and_settings() -> Iterator[None]:
    seed, settings = config._seed, dict(config._settings)
    generators, on_import = global_rng.capture(), dict(import_actions)
    try:
        yield
    finally:
        config._seed = seed
        config._settings.update(settings)
        global_rng.restore(generators)
        import_actions.clear()
        import_actions.update(on_import)

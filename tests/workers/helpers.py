"""Ways to watch workers, and to run a pipeline in a program of its own."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import orchestra

PATIENCE = 60
"""Seconds to wait for something that ought to happen at once."""
START_METHODS = multiprocessing.get_all_start_methods()

_PRELUDE = """\
import multiprocessing, os, sys, threading
import numpy as np
import orchestra.dataset as ds
numbers = lambda count: ds.NumpySlicesDataset(np.arange(count), ["a"], shuffle=False)
"""


def worker_pids():
    children = multiprocessing.active_children()
    return {child.pid for child in children if child.name == "orchestra-worker"}


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("orchestra-")}


def have_ended(threads):
    for thread in threads:
        thread.join(PATIENCE)
    return not any(thread.is_alive() for thread in threads)


def hang():
    threading.Event().wait()


def source_code(body):
    return _PRELUDE + textwrap.dedent(body)


@contextmanager
def program(*arguments):
    """Start Python with pipes for its three streams, and kill it if it outlives the block."""
    environment = {**os.environ, "PYTHONPATH": str(Path(orchestra.__file__).parents[1])}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *arguments], text=True, env=environment, **pipes) as run:
        try:
            yield run
        finally:
            run.kill()


def output_of(body):
    """Run `python -c`, which has to end well and in silence, and so do its workers."""
    with program("-c", source_code(body)) as run:
        output, errors = run.communicate(timeout=PATIENCE)
    assert (run.returncode, errors) == (0, "")
    return output.strip()

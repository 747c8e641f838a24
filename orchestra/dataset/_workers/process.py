"""A worker process, from both sides."""

import gc
import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import Any

from orchestra.dataset import _steps
from orchestra.dataset._context import describe
from orchestra.dataset._global_rng import preserve_rng
from orchestra.dataset._steps import Outcome, Progress, Step, Task
from orchestra.dataset._workers.channel import Channel, Unsendable
from orchestra.dataset._workers.start_method import main_guard_advice, start_method
from orchestra.errors import PipelineError

_PARENT_CHECK_SECONDS = 0.5
_LEFT_TO_THE_PARENT = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class WorkerDied(Exception):
    def __init__(self, exit_code: int | None) -> None:
        was_killed = exit_code is not None and exit_code < 0
        how = f"was killed by {_signal_name(-(exit_code or 0))}" if was_killed else None
        super().__init__(how or f"exited with code {exit_code}")
        self.remedy = (
            "If memory ran out, use fewer workers or a lower ds.config.set_read_ahead_bytes()."
            if was_killed
            else f"Its own message is above. {main_guard_advice()}".rstrip()
        )


class WorkerProcess:
    """The parent's side. One thread at a time calls `run`."""

    def __init__(self, context: Any, steps: Sequence[Step] | bytes) -> None:
        self.progress: Progress = _shared_progress(context)
        self._owner = os.getpid()
        ours, theirs = context.Pipe()
        # As an argument, a large pickle would block the start for good if the worker died early.
        self._unsent = steps if isinstance(steps, bytes) else None
        arguments = (theirs, None if self._unsent else steps, self.progress)
        self._process = context.Process(
            target=_work, args=arguments, name="orchestra-worker", daemon=True
        )
        with warnings.catch_warnings(), _signals_held(context):
            # Python 3.12 warns of any fork beside a thread, and BLAS libraries always have some.
            warnings.simplefilter("ignore", DeprecationWarning)
            # So does JAX, which workers have no reason to call.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            try:
                self._process.start()
            except (EOFError, ConnectionError) as error:  # the fork server has died of the script
                raise PipelineError(
                    f"A worker could not start. Its own message is above. {main_guard_advice()}"
                ) from error
        # At exit, multiprocessing sends its daemons a SIGTERM, and waits for them.
        self._process.terminate = self._process.kill
        theirs.close()
        self._channel = Channel.offer(ours)
        self._reaping = threading.Lock()
        self._was_ended = False

    def run(self, task: Task) -> Outcome:
        try:
            if self._unsent:
                self._channel.send(self._unsent)
                self._unsent = None
            self._channel.send(task)
            reply = self._channel.receive(self._process.sentinel)
        except (EOFError, OSError):
            with self._reaping:
                self._process.join(1)
            raise WorkerDied(self._process.exitcode) from None
        if isinstance(reply, BaseException):
            raise reply
        assert isinstance(reply, Outcome)
        return reply

    def is_wanted(self) -> bool:
        return not self._was_ended

    def end(self) -> None:
        self._was_ended = True
        if os.getpid() == self._owner:  # a forked child that collects its copy must not
            self._process.kill()
            with self._reaping:
                self._process.join()


def start_processes(steps: Sequence[Step], count: int) -> list[WorkerProcess]:
    """Start workers in the way that `multiprocessing` is set to, without settling that setting."""
    context = multiprocessing.get_context(start_method())
    payload = steps if context.get_start_method() == "fork" else _pickled(steps)
    processes: list[WorkerProcess] = []
    try:
        for _ in range(count):
            processes.append(WorkerProcess(context, payload))
    except BaseException:
        for process in processes:
            process.end()
        raise
    return processes


def _shared_progress(context: Any) -> Any:
    if context.get_start_method() == "fork":
        return memoryview(mmap.mmap(-1, 16)).cast("q")
    return context.RawArray("q", 2)  # for an instant this has a name, which a kill would leave


@contextmanager
def _signals_held(context: Any) -> Iterator[None]:
    """Start a worker with these signals blocked, since it needs a moment to set its handlers."""
    if context.get_start_method() == "forkserver":  # it would pass the block on to others' children
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_PARENT)
    try:
        if context.get_start_method() == "spawn":
            resource_tracker.ensure_running()  # its first start lifts the block
            signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_PARENT)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _pickled(steps: Sequence[Step]) -> bytes:
    from orchestra.dataset._workers.pickling import pickled

    try:
        return pickled(steps)
    except Exception as error:
        raise PipelineError(
            f"{steps[-1].title} cannot be sent to a worker process: {describe(error)}. Open files "
            "and locks inside the function, or use threads (python_multiprocessing=False)."
        ) from error


def _work(connection: Any, steps: Sequence[Step] | None, progress: Progress) -> None:
    # These may be sent to the whole group, and the parent needs its workers to finish the step.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)  # programs that are run here would inherit SIG_IGN
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _LEFT_TO_THE_PARENT)
    # A collection would touch, and so copy, every page that is shared with the parent.
    gc.freeze()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        channel = Channel.accept(connection)
        payload = b"" if steps else channel.receive()
    except (EOFError, ConnectionError):
        return
    loaded = steps or pickle.loads(payload)
    del payload
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a forked copy of its thread pool would hang
    with suppress(EOFError, ConnectionError), preserve_rng():
        for tasks in itertools.count(1):
            # A search of the user's objects is too dear for every task.
            _answer(channel, loaded, progress, searches=tasks > 1 and tasks.bit_count() == 1)


def _answer(channel: Channel, steps: Sequence[Step], progress: Progress, *, searches: bool) -> None:
    try:
        outcome = _steps.run_from_state(steps, channel.receive(), progress)
        if searches:
            outcome.strays = [step.own.strays() if step.own else set() for step in steps]
        if outcome.failure:
            outcome.failure.error = _portable(outcome.failure.error)
        channel.send(outcome)
    except (PipelineError, Unsendable) as error:
        channel.send(error)


def _portable(error: BaseException) -> BaseException:
    """Return an error that survives pickling, with the worker's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(describe(error))
    copy.add_note(f"In the worker process:\n{trace}")
    return copy


def _exit_with_parent(parent: int) -> None:
    # Either sign alone can fail: a sibling may hold the sentinel open, and under a fork server
    # the parent that the system knows is that server.
    process = multiprocessing.parent_process()
    assert process is not None
    while not wait([process.sentinel], _PARENT_CHECK_SECONDS) and os.getppid() == parent:
        pass
    os._exit(1)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

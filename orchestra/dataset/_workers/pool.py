"""A set of workers. Each is a thread that runs tasks itself, or hands them to its own process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import attrs

from orchestra.dataset import _steps, config
from orchestra.dataset._steps import Outcome, Progress, Step, Task
from orchestra.dataset._threads import EngineThread
from orchestra.dataset._workers.channel import Unsendable
from orchestra.dataset._workers.process import WorkerDied, WorkerProcess, start_processes
from orchestra.support import OF_THIS_RANK, logger

_POLL_SECONDS = 0.1
_WARN_AFTER_SECONDS = 30


class WorkerFault(Exception):
    """A worker died, hangs or cannot answer. The text names the stage and the row."""


@attrs.define
class Ticket:
    task: Task | None
    future: Future[Outcome] = attrs.Factory(Future)
    progress: Progress | None = None
    """That of its worker, once one has taken it."""


class Pool:
    def __init__(self, steps: Sequence[Step], *, threads: bool) -> None:
        self.size = 0
        self._steps = steps
        self._threads = threads
        self._tickets: SimpleQueue[Ticket | None] = SimpleQueue()
        self._is_closed = False
        self._processes: list[WorkerProcess] = []
        self._servers: list[threading.Thread] = []

    def resize(self, size: int) -> None:
        """Start more workers, or let some leave once they have done the tasks so far."""
        if self._is_closed:
            return
        missing, self.size = size - self.size, size
        for _ in range(-missing):
            self._tickets.put(None)
        if self._threads:
            for _ in range(missing):
                progress = [0, 0]
                # Threads share the global generators with the model, so they never touch them.
                run = partial(_steps.run, self._steps, progress=progress, seeded=False)
                self._start_server(run, progress, lambda: None)
        elif missing > 0:
            # Processes first, so that as few threads as possible exist when they are forked.
            started = start_processes(self._steps, missing)
            self._processes = [*filter(WorkerProcess.is_wanted, self._processes), *started]
            for process in started:
                self._start_server(process.run, process.progress, process.end)

    def submit(self, task: Task) -> Ticket:
        ticket = Ticket(task)
        self._tickets.put(ticket)
        return ticket

    def wait(self, ticket: Ticket, where: Callable[[int, int], str]) -> Outcome:
        """Return the task's outcome. `where(step, row)` names a place in it."""
        timeout = config.get_worker_timeout()
        patience = min(timeout / 2, _WARN_AFTER_SECONDS)
        # Counted in polls, not by the clock, so that a suspended job wakes up unharmed.
        place, polls = _place(ticket), 0
        while not ticket.future.done() and not wait([ticket.future], _POLL_SECONDS).done:
            place, polls = (place, polls + 1) if place == _place(ticket) else (_place(ticket), 0)
            if polls == round(patience / _POLL_SECONDS):
                logger.warning(
                    f"A worker has spent {patience:g} s in {where(*place)}.", extra=OF_THIS_RANK
                )
            if polls * _POLL_SECONDS >= timeout or self._is_closed:
                raise WorkerFault(
                    f"A worker hangs in {where(*place)}: no row has finished for {timeout:g} s. "
                    "If rows can take that long, raise the limit with "
                    "ds.config.set_worker_timeout(seconds)."
                )
        try:
            return ticket.future.result()
        except Unsendable as error:
            raise WorkerFault(
                f"The values of {where(*_place(ticket))} cannot pass between processes: {error}. "
                "Return arrays, numbers or strings, or use threads (python_multiprocessing=False)."
            ) from error.__cause__
        except WorkerDied as death:
            # A prefetching thread may still be waiting when workers are ended on purpose.
            if not self._is_closed and threading.main_thread().is_alive():
                logger.warning(f"A worker {death} in {where(*_place(ticket))}.")
            raise WorkerFault(
                f"A worker {death} in {where(*_place(ticket))}. {death.remedy}"
            ) from None

    def close(self) -> None:
        self._is_closed = True
        with suppress(Empty):
            while True:
                if ticket := self._tickets.get_nowait():
                    ticket.future.cancel()
        for _ in self._servers:
            self._tickets.put(None)
        for process in self._processes:
            process.end()
        self._processes = []

    def _start_server(
        self, run: Callable[[Task], Outcome], progress: Progress, end: Callable[[], None]
    ) -> None:
        serve = partial(_serve, self._tickets, run, progress, end)
        server = EngineThread("worker", serve, self.close)
        server.start()
        self._servers = [*filter(threading.Thread.is_alive, self._servers), server]


def _place(ticket: Ticket) -> tuple[int, int]:
    return (ticket.progress[0], ticket.progress[1]) if ticket.progress else (0, 0)


def _serve(
    tickets: SimpleQueue[Ticket | None],
    run: Callable[[Task], Outcome],
    progress: Progress,
    end: Callable[[], None],
) -> None:
    while ticket := tickets.get():
        task, ticket.task = ticket.task, None
        if task and ticket.future.set_running_or_notify_cancel():
            progress[0] = progress[1] = 0
            ticket.progress = progress
            try:
                ticket.future.set_result(run(task))
            except BaseException as error:
                ticket.progress = list(progress)
                ticket.future.set_exception(error)
        del task, ticket
    end()

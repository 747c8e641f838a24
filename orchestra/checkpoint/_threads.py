"""The threads that write and delete checkpoints while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def started(work: Callable[[], None], name: str) -> Future[None]:
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    # A daemon, unlike an executor's threads, so that a second Ctrl-C need not wait for it.
    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome

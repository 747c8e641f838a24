"""`Sender`: runs a pipeline in the background, with nobody taking its rows."""

import threading
from collections.abc import Callable

from orchestra.dataset import _validation
from orchestra.dataset._executor import Executor
from orchestra.dataset._feedback.hooks import Cancelled
from orchestra.dataset._threads import EngineThread
from orchestra.support import logger


class Sender:
    """What `Dataset.to_device` returns. Its rows are discarded, so it serves to drive callbacks."""

    def __init__(self, new_executor: Callable[[], Executor]) -> None:
        self._new_executor = new_executor
        self._sending: _Sending | None = None

    def send(self, num_epochs: int = -1) -> None:
        """Return at once, and run *num_epochs* epochs on a thread; -1 is until `stop_send`."""
        epochs = _validation.count_or_endless("num_epochs", num_epochs)
        if self._sending and self._sending.is_alive():
            raise RuntimeError("This sender is still sending. Call stop_send() first.")
        self._sending = _Sending(self._new_executor(), epochs)
        self._sending.start()

    def stop_send(self) -> None:
        """End the sending after its current row, and raise its error if it had one."""
        if (sending := self._sending) is None:
            return
        sending.cancel()
        if sending is threading.current_thread():
            return
        sending.join()
        self._sending = None
        if sending.error:
            raise sending.error


class _Sending(EngineThread):
    def __init__(self, executor: Executor, epochs: int) -> None:
        super().__init__("send", self._send, self.cancel)
        self._executor = executor
        self._epochs = epochs
        self._is_cancelled = False
        self.error: BaseException | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        self._executor.feedback.cancel()

    def _send(self) -> None:
        for part in (self._read, self._executor.stop):
            try:
                part()
            except Cancelled:
                continue
            except BaseException as error:
                if threading.main_thread().is_alive():  # or its workers were ended for the exit
                    logger.error(f"Sending failed, and stop_send() will raise this: {error}")
                self.error = self.error or error

    def _read(self) -> None:
        while not self._is_cancelled and self._executor.epoch != self._epochs:
            self._executor.next_row()

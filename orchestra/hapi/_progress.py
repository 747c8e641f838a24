"""`ProgBarLogger`."""

import time
from collections.abc import Iterable
from functools import cached_property

from orchestra.hapi._callback import Callback, Logs, is_local_rank_zero, overridable
from orchestra.hapi._progress_line import progress_line
from orchestra.support.checks import whole


class _Pass:
    """How far one epoch, evaluation or prediction has got, and what has been shown of it."""

    def __init__(self, total: int | None = None, names: Iterable[str] | None = None) -> None:
        self.total = total
        self.names = list(names or ())
        self.samples = 0
        self.shown_count = 0
        self.open_width = 0  # of a line that the next one will be drawn over
        self.start_at(0)

    def start_at(self, count: int) -> None:
        self.count = self._first_count = count
        self._started = self._last_batch_ended = time.perf_counter()

    def add_batch(self, samples: int) -> None:
        self.count += 1
        self.samples += samples
        self._last_batch_ended = time.perf_counter()

    def seconds_per_step(self) -> float:
        return (self._last_batch_ended - self._started) / max(1, self.count - self._first_count)


class ProgBarLogger(Callback):
    """Prints progress to stdout every *log_freq* batches, and after the last.

    *verbose* is 0 for silence, 1 for a bar that is redrawn in place, or 2 for a line each time.
    Only local rank 0 prints.
    """

    def __init__(self, log_freq: int = 1, verbose: int = 2) -> None:
        if verbose not in (0, 1, 2):
            raise ValueError(
                f"verbose must be 0 (silent), 1 (a bar) or 2 (lines), but got {verbose!r}."
            )
        self.log_freq = whole("log_freq", log_freq, 1)
        self.verbose = verbose

    # One for each mode, so that an evaluation inside an epoch leaves the epoch's count alone.
    @cached_property
    def _passes(self) -> dict[str, _Pass]:
        return {mode: _Pass() for mode in ("train", "eval", "test")}

    @overridable
    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not self.params.get("epochs"):
            raise AssertionError(
                f"ProgBarLogger needs the number of epochs, but params['epochs'] is "
                f"{self.params.get('epochs')!r}. Set epochs to 1 or more."
            )
        if not self.params.get("metrics"):
            raise AssertionError(
                f"ProgBarLogger has nothing to show: params['metrics'] is "
                f"{self.params.get('metrics')!r}. Give Model.prepare a loss or metrics."
            )

    @overridable
    def on_epoch_begin(self, epoch: int | None = None, logs: Logs | None = None) -> None:
        self._write(f"Epoch {'?' if epoch is None else epoch + 1}/{self.params.get('epochs')}\n")
        self._passes["train"] = _Pass(self.params.get("steps"), self.params.get("metrics"))

    @overridable
    def on_train_batch_end(self, step: int, logs: Logs | None = None) -> None:
        self._advance("train", logs or {})

    @overridable
    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._finish("train", logs or {})

    @overridable
    def on_eval_begin(self, logs: Logs | None = None) -> None:
        self._begin("eval", "Eval", logs or {})

    @overridable
    def on_eval_batch_end(self, step: int, logs: Logs | None = None) -> None:
        self._advance("eval", logs or {})

    @overridable
    def on_eval_end(self, logs: Logs | None = None) -> None:
        self._finish("eval", logs or {})
        self._write(f"Eval samples: {self._passes['eval'].samples}\n")

    # These three call super() so that a subclass's on_predict_* hooks are not lost.
    @overridable
    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._begin("test", "Predict", logs or {})
        super().on_test_begin(logs)

    @overridable
    def on_test_batch_end(self, step: int, logs: Logs | None = None) -> None:
        self._advance("test", logs or {})
        super().on_test_batch_end(step, logs)

    @overridable
    def on_test_end(self, logs: Logs | None = None) -> None:
        self._finish("test", logs or {})
        self._write(f"Predict samples: {self._passes['test'].samples}\n")
        super().on_test_end(logs)

    def _resume_at(self, count: int) -> None:
        """Go on from *count* batches in the epoch just begun, and time only those that follow."""
        self._passes["train"].start_at(count)

    def _begin(self, mode: str, title: str, logs: Logs) -> None:
        self._write(f"{title} begin...\n")
        self._passes[mode] = _Pass(logs.get("steps"), logs.get("metrics"))

    def _advance(self, mode: str, logs: Logs) -> None:
        current = self._passes[mode]
        current.add_batch(logs.get("batch_size", 1))
        is_before_last = current.total is None or current.count < current.total
        if is_before_last and current.count % self.log_freq == 0:
            self._show(current, logs, is_last=False)

    def _finish(self, mode: str, logs: Logs) -> None:
        current = self._passes[mode]
        if current.count != current.shown_count and current.total != 0:
            self._show(current, logs, is_last=True)
        elif current.open_width:  # the data ended short of its total
            self._write("\n")
        current.open_width = 0

    def _show(self, current: _Pass, logs: Logs, *, is_last: bool) -> None:
        current.shown_count = current.count
        if not self._is_printing():
            return
        in_place = self.verbose == 1
        line = progress_line(
            current.count,
            current.total,
            current.names,
            logs,
            seconds_per_step=current.seconds_per_step(),
            with_bar=in_place,
        )
        stays_open = in_place and not is_last and current.total is not None
        text = "\r" + line.ljust(current.open_width) if in_place else line
        current.open_width = len(line) if stays_open else 0
        self._write(text if stays_open else text + "\n")

    def _write(self, text: str) -> None:
        if self._is_printing():
            print(text, end="", flush=True)

    def _is_printing(self) -> bool:
        return self.verbose != 0 and is_local_rank_zero()

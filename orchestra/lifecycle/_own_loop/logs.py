"""What a loop of one's own logs: each value's mean over the steps since the last log."""

from functools import partial
from math import prod
from numbers import Real
from typing import Any

from orchestra.codec import Deferred, Number, is_jax_array, is_tensor, to_plain, weighted_sum


class StepLogs:
    def __init__(self) -> None:
        self._of_step: dict[str, list[Number]] = {}
        self._awaited: dict[str, Number] = {}
        """The latest step's numbers, which may still be on a device."""
        self._sums: dict[str, list[float]] = {}
        """For each name, the sum and the count of its steps."""
        self._latest: dict[str, Any] = {}
        """The values that have no mean."""
        self._losses = [0.0, 0.0]
        """The sum and the count, over the whole run."""

    def note(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if (number := _as_number(value)) is not None and isinstance(name, str):
                self._of_step.setdefault(name, []).append(number)
            elif name in ("loss", "learning_rate"):
                raise TypeError(f"{name} must be one number, but got {value!r:.80}. Log its mean.")
            else:
                self._latest |= to_plain({name: value}, "logs")

    def end_step(self) -> dict[str, Number]:
        """Return the step's numbers. One that was noted several times counts by its mean."""
        self._settle()
        self._awaited = {
            name: noted[0]
            if len(noted) == 1
            else weighted_sum([(1 / len(noted), n) for n in noted])
            for name, noted in self._of_step.items()
        }
        self._of_step = {}
        return self._awaited

    def take(self) -> dict[str, Any]:
        """Return the next log, which is empty if nothing was noted."""
        self._settle()
        logs = {name: total / count for name, (total, count) in self._sums.items()} | self._latest
        self._sums, self._latest = {}, {}
        return logs

    def mean_loss(self) -> float | None:
        self._settle()
        return self._losses[0] / self._losses[1] if self._losses[1] else None

    def state(self) -> list[Any]:
        self._settle()
        return [self._sums, self._latest, self._losses]

    def restore(self, state: list[Any]) -> None:
        self._sums, self._latest, self._losses = state

    def _settle(self) -> None:
        for name, number in self._awaited.items():
            if name == "learning_rate":  # the latest, as a Trainer logs it
                self._latest[name] = float(number)
                continue
            own = self._sums.setdefault(name, [0.0, 0.0])
            for sums in (own, self._losses) if name == "loss" else (own,):
                sums[0] += float(number)
                sums[1] += 1
        self._awaited = {}


def _as_number(value: Any) -> Number | None:
    if isinstance(value, float | Real):
        try:
            return float(value)
        except OverflowError:  # such an integer has no mean, and is logged as it is
            return None
    if not hasattr(value, "shape") or prod(value.shape) != 1:
        return None
    if is_tensor(value):
        from orchestra.backends.pytorch import read

        return read(value.detach())
    if is_jax_array(value):
        return Deferred(partial(float, value.reshape(())))
    return _as_number(value.item())

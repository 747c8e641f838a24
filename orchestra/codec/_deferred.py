"""A number that a device has yet to hand over."""

from collections.abc import Callable


class Deferred:
    """`float()` of it waits for the device. Users' code never sees one."""

    __slots__ = ("_read", "_value")

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read
        self._value: float | None = None

    def __float__(self) -> float:
        if self._value is None:
            self._value = float(self._read())
        return self._value


Number = float | Deferred


def weighted_sum(terms: list[tuple[float, Number]]) -> Number:
    """It is the same sum whether or not a term is deferred."""

    def total() -> float:
        result = 0.0
        for weight, value in terms:
            result += weight * float(value)
        return result

    return Deferred(total) if any(type(value) is Deferred for _, value in terms) else total()

"""Feeds a model's metrics, and builds the logs of each batch."""

from collections.abc import Sequence
from typing import Any

from orchestra.hapi._networks import Network, Pass

_METHODS = ("name", "reset", "update", "accumulate")


def checked_metrics(given: Any) -> list[Any]:
    metrics = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for metric in metrics:
        if isinstance(metric, type) or not all(callable(getattr(metric, m, 0)) for m in _METHODS):
            raise TypeError(
                f"{metric!r:.80} is not a metric. Give an object with the methods "
                f"{', '.join(_METHODS)}, such as hapi.Accuracy()."
            )
    names = ["loss", "batch_size", "step", *_names_of(metrics)]
    if clashing := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"The logs would have {clashing[0]!r} twice. Give that metric a new name.")
    return metrics


class Scorer:
    def __init__(self, network: Network, metrics: Sequence[Any]) -> None:
        self._network = network
        self.metrics = metrics
        self.names = ["loss"] * network.has_loss + _names_of(metrics)

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def logs(self, done: Pass, rows: int, step: int) -> dict[str, Any]:
        """Count the batch in, and return its logs."""
        logs: dict[str, Any] = {"loss": done.losses} if self._network.has_loss else {}
        for metric in self.metrics:
            values = [*done.outputs, *done.labels]
            if hasattr(metric, "compute"):
                values = _listed(metric.compute(*values))
            metric.update(*map(self._network.to_numpy, values))
            logs.update(_values_of(metric))
        return {**logs, "batch_size": rows, "step": step}


def copied(logs: dict[str, Any]) -> dict[str, Any]:
    """Return logs that a hook may change without any other hook seeing it."""
    return {name: list(v) if type(v) is list else v for name, v in logs.items()}


def _values_of(metric: Any) -> dict[str, Any]:
    names, result = metric.name(), metric.accumulate()
    if isinstance(names, str):
        return {names: result}
    is_array_of_all = len(names) > 1 and getattr(result, "ndim", 0) > 0
    values = list(result) if is_array_of_all else _listed(result)
    if len(values) != len(names):
        raise ValueError(
            f"{type(metric).__name__} has {len(names)} names, but accumulate() returned "
            f"{result!r:.80}. Return one value for each name."
        )
    return dict(zip(names, values, strict=True))


def _names_of(metrics: Sequence[Any]) -> list[str]:
    return [name for metric in metrics for name in _listed(metric.name())]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]

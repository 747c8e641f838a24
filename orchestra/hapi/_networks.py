"""What `Model` needs of a network beyond a backend: its outputs, and the labels beside them.

Here a batch is a list of fields, or a dict of them from a pipeline or a row that had names.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from orchestra.backends import LABELS, Backend, backend_for


class Pass(NamedTuple):
    """One batch through the network."""

    losses: list[float]
    outputs: list[Any]
    labels: list[Any]
    result: Any = None
    """What a `RunCallback` sees as `net_outputs`."""


class Network(Protocol):
    backend: Backend
    has_loss: bool

    def before_step(self, batch: Any, *, outputs: bool) -> None:
        """A step on *batch* is next. *outputs* tells whether `trained` has to have those."""

    def trained(self, batch: Any, loss: float) -> Pass:
        """Return the pass of the step that has just been taken."""

    def infer(self, batch: Any, *, loss: bool, outputs: bool) -> Pass:
        """Run a batch, inside the backend's `evaluating`."""

    def to_numpy(self, value: Any) -> Any: ...


def network_for(model: Any, loss: Any, *, optimizes: bool, takes_all: bool = False) -> Network:
    """With *takes_all*, a torch module without a loss gets every field as an input."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from orchestra.hapi._torch_network import TorchNetwork

        return TorchNetwork(model, loss, optimizes=optimizes, takes_all=takes_all)
    return _FunctionalNetwork(backend_for(model))


def fields_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, tuple | list) else [batch]


class _FunctionalNetwork:
    """A model that brings its own loss function, and gets each batch whole."""

    has_loss = True

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._outputs: list[Any] = []

    def before_step(self, batch: Any, *, outputs: bool) -> None:
        # Its loss function returns no outputs, and after the step the weights are others.
        self._outputs = self.infer(batch, loss=False, outputs=True).outputs if outputs else []

    def trained(self, batch: Any, loss: float) -> Pass:
        return Pass([loss], self._outputs, _labels_of(batch), loss)

    def infer(self, batch: Any, *, loss: bool, outputs: bool) -> Pass:
        result = self.backend.evaluate(batch, loss=loss, outputs=outputs)
        losses = [] if result.loss is None else [result.loss]
        return Pass(losses, list(result.outputs), _labels_of(batch))

    def to_numpy(self, value: Any) -> Any:
        return np.asarray(value)


def _labels_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and LABELS in batch:
        return [batch[LABELS]]
    return fields_of(batch)[1:][-1:]

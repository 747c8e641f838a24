"""Chooses the backend for a model, without importing a framework that is not in use."""

import sys
from typing import Any

from orchestra.backends._numpy import NumpyBackend, NumpyModel
from orchestra.backends._protocol import Backend


def backend_for(model: Any) -> Backend:
    if isinstance(model, NumpyModel):
        return NumpyBackend(model)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from orchestra.backends._torch import TorchBackend

        return TorchBackend(model)
    found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(
        f"model must be an instance of torch.nn.Module or orchestra.NumpyModel, but got {found}."
    )

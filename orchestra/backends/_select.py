"""Chooses the backend for a model, without importing a framework that is not in use."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from orchestra.backends._jax.model import JaxModel
from orchestra.backends._numpy import NumpyBackend, NumpyModel
from orchestra.backends._protocol import Backend
from orchestra.core import _plugins

T = TypeVar("T")


def register_backend(name: str) -> Callable[[T], T]:
    """Let `Trainer(model, backend=name)` call a class or function with the model.

    That returns a `Backend`, or a model of a kind that Orchestra knows.
    """

    def check(value: Any) -> None:
        if not callable(value):
            raise TypeError(f"Cannot register {value!r} as {name!r}: give a class or a function.")

    return _plugins.registrar("backend", name, check)


def backend_for(model: Any, name: str | None = None) -> Backend:
    if name is not None:
        made = _plugins.load(name, "backend", "backend")(model)
        return made if isinstance(made, Backend) else backend_for(made)
    if isinstance(model, NumpyModel):
        return NumpyBackend(model)
    if isinstance(model, JaxModel):
        from orchestra.backends._jax.backend import JaxBackend

        return JaxBackend(model)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from orchestra.backends._torch.backend import TorchBackend

        return TorchBackend(model)
    found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(
        "model must be an instance of torch.nn.Module, orchestra.NumpyModel or orchestra.JaxModel, "
        f"but got {found}. For another kind, name a plugin in backend=."
    )

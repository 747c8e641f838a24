"""SGD and AdamW for `NumpyModel`, with the arithmetic and the attributes of torch's."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestra.backends._protocol import Array
from orchestra.support import checks


class NumpyOptimizer(ABC):
    """Updates the arrays of *params* in place. Each of `param_groups` lists its names."""

    def __init__(self, params: dict[str, Array], **settings: Any) -> None:
        if not isinstance(params, dict):
            raise TypeError(f"An optimiser takes model.params, but got a {type(params).__name__}.")
        for name, value in settings.items():
            for each in value if isinstance(value, tuple) else [value]:
                checks.number(name, each)
        self.params = params
        self.param_groups: list[dict[str, Any]] = [{"params": list(params), **settings}]
        self.state: dict[str, dict[str, Any]] = {}

    def step(self, grads: Mapping[str, Array]) -> None:
        """Update each parameter that has a gradient."""
        for group in self.param_groups:
            for name in group["params"]:
                if name in grads:
                    state = self.state.setdefault(name, {})
                    self._update(self.params[name], grads[name], state, group)

    def state_dict(self) -> dict[str, Any]:
        """Return the moments and the settings, in the form that torch's optimisers use."""
        return {"state": self.state, "param_groups": self.param_groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take on a copy of what `state_dict` returned."""
        state = copy.deepcopy(state)
        self.state, self.param_groups = state["state"], state["param_groups"]

    @abstractmethod
    def _update(
        self, param: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]
    ) -> None: ...


class SGD(NumpyOptimizer):
    """Stochastic gradient descent for a `NumpyModel`: `SGD(model.params, lr=0.1)`."""

    def __init__(
        self,
        params: dict[str, Array],
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _update(
        self, param: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * param
        if group["momentum"]:
            grad = state["velocity"] = group["momentum"] * state.get("velocity", 0.0) + grad
        param -= group["lr"] * grad


class AdamW(NumpyOptimizer):
    """Adam with decoupled weight decay, for a `NumpyModel`: `AdamW(model.params, lr=1e-3)`."""

    def __init__(
        self,
        params: dict[str, Array],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)

    def _update(
        self, param: Array, grad: Array, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        if not state:
            state.update(step=0, mean=np.zeros_like(param), square=np.zeros_like(param))
        beta1, beta2 = group["betas"]
        state["step"] += 1
        state["mean"] += (1 - beta1) * (grad - state["mean"])
        state["square"] += (1 - beta2) * (grad * grad - state["square"])
        scale = np.sqrt(state["square"]) / math.sqrt(1 - beta2 ** state["step"]) + group["eps"]
        if group["weight_decay"]:
            param *= 1 - group["lr"] * group["weight_decay"]
        param -= group["lr"] / (1 - beta1 ** state["step"]) * state["mean"] / scale

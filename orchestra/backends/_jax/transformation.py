"""The user's optax transformation, as an optimiser whose rate a schedule can set."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from orchestra.backends._jax import trees
from orchestra.backends._jax.compiling import jitted
from orchestra.backends._jax.optimizers import JaxOptimizer

_RATE = "learning_rate"


def is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


class Transformation(JaxOptimizer):
    """Scales the updates by how far its one group's `lr` has moved from where it began.

    That begins at the rate that `optax.inject_hyperparams` shows, if it is constant, or else at 1.
    """

    def __init__(self, transformation: Any, params: Any) -> None:
        super().__init__(params)
        part = trees.trained_part(params)
        self._update = transformation.update
        self.state = transformation.init(part)
        self._takes_loss = _needs_loss(self._update, self.state, part)
        self._rate_leaf, self._own_rate = None, 1.0
        self._first_lr = self._constant_rate() or 1.0
        self.param_groups = [{"params": list(self._shapes), "lr": self._first_lr}]

    def updated(self, params: Any, grads: Any, loss: Callable[[], Any]) -> Any:
        is_constant = self._constant_rate() is not None
        params, self.state = jitted(_step, self._update)(
            params, grads, self.state, self._extras(loss), self._factor()
        )
        if is_constant:
            self._rate_leaf = _injected(self.state).hyperparams[_RATE]
        return params

    def rate(self, params: Any, grads: Any, loss: Callable[[], Any]) -> float:
        if _injected(self.state) is None:
            return self._factor()
        if (own := self._constant_rate()) is None:
            peek = jitted(_next_rate, self._update)
            own = float(peek(params, grads, self.state, self._extras(loss)))
        return own * self._factor()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "first_lr": self._first_lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._first_lr = state["first_lr"]

    def _factor(self) -> float:
        return float(self.param_groups[0]["lr"]) / self._first_lr

    def _extras(self, loss: Callable[[], Any]) -> dict[str, Any]:
        return {"value": loss()} if self._takes_loss else {}

    def _constant_rate(self) -> float | None:
        """It is read from the device only if something other than a step has replaced it."""
        injected = _injected(self.state)
        if injected is None or _RATE in getattr(injected, "hyperparams_states", [_RATE]):
            return None
        if (leaf := injected.hyperparams[_RATE]) is not self._rate_leaf:
            self._rate_leaf, self._own_rate = leaf, float(jax.numpy.asarray(leaf))
        return self._own_rate


def _step(
    update: Callable[..., Any], params: Any, grads: Any, state: Any, extras: Any, factor: float
) -> tuple[Any, Any]:
    part = trees.trained_part(params)
    updates, state = update(grads, state, part, **extras)
    part = optax.apply_updates(part, jax.tree.map(lambda each: factor * each, updates))
    return trees.with_trained_part(params, part), state


def _next_rate(update: Callable[..., Any], params: Any, grads: Any, state: Any, extras: Any) -> Any:
    """The state shows a schedule's rate only after the step. XLA drops the rest of that."""
    _, state = update(grads, state, trees.trained_part(params), **extras)
    return _injected(state).hyperparams[_RATE]


def _injected(state: Any) -> Any:
    """Return the first part of the state that holds an injected learning rate, or None."""

    def holds_rate(node: Any) -> bool:
        return _RATE in getattr(node, "hyperparams", ())

    return next(filter(holds_rate, jax.tree.leaves(state, is_leaf=holds_rate)), None)


def _needs_loss(update: Callable[..., Any], state: Any, params: Any) -> bool:
    """Find out by tracing, since a chain does not show its parts' signatures."""
    for extras in ({}, {"value": 0.0}):
        try:
            jax.eval_shape(update, params, state, params, **extras)
        except TypeError as error:
            if "required" not in str(error):
                raise
            missing = error
        else:
            return bool(extras)
    raise TypeError(
        f"This optimiser needs more than the gradients, the parameters and the loss: {missing}. "
        "Use one without a line search, such as optax.lbfgs(rate, linesearch=None)."
    ) from missing

"""`JaxModel`, which imports JAX only when one is made."""

from collections.abc import Callable
from typing import Any

from orchestra.support import require


class JaxModel:
    """A model made of a pytree of arrays and two pure functions, which Orchestra jits.

    `loss_fn(params, batch, key)` returns the batch's mean loss. `predict(params, batch)` returns
    the outputs that `compute_metrics` and `Trainer.predict` get. Each step puts a new tree in
    `params` and leaves the old one intact; a callback may assign it too.
    """

    def __init__(
        self,
        params: Any,
        loss_fn: Callable[[Any, Any, Any], Any],
        predict: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        for module in ("jax", "optax"):
            require(module, extra="jax", needed_by="JaxModel")
        from orchestra.backends._jax import trees

        if not callable(loss_fn) or not (predict is None or callable(predict)):
            raise TypeError("loss_fn, and predict if it is given, must be functions.")
        self.params = trees.as_parameters(params)
        self.loss_fn = loss_fn
        self.predict = predict

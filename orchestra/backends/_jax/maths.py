"""What is traced: the loss, its gradients, their norm, and the outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from orchestra.backends._jax import trees


def loss(loss_fn: Callable[..., Any], params: Any, batch: Any, words: Any) -> Any:
    """Return the batch's loss, with a key made of two random *words*."""
    key = jax.random.fold_in(jax.random.key(words[0]), words[1])
    value = _call(loss_fn, params, batch, key)
    is_number = trees.is_numeric(value) and jnp.size(value) == 1
    if not (is_number and jnp.issubdtype(jnp.result_type(value), jnp.floating)):
        raise ValueError(
            "The model returned no loss: loss_fn must return one floating-point number, the "
            f"batch's mean loss, and nothing beside it, but it returned {value!r:.80}."
        )
    return jnp.reshape(value, ())


def loss_and_share(
    loss_fn: Callable[..., Any], params: Any, batch: Any, words: Any, share: float
) -> tuple[Any, Any]:
    """Return the loss, and *share* times its gradients."""

    def of_trained(part: Any) -> Any:
        return loss(loss_fn, trees.with_trained_part(params, part), batch, words)

    value, grads = jax.value_and_grad(of_trained)(trees.trained_part(params))
    # Of a complex parameter, JAX gives the conjugate of the direction of steepest ascent.
    return value, jax.tree.map(lambda grad: share * grad.conj(), grads)


def outputs(predict: Callable[..., Any], params: Any, batch: Any) -> tuple[Any, ...]:
    result = _call(predict, params, batch)
    if isinstance(result, Mapping):
        result = tuple(result.values())  # here, since jit would sort the keys
    arrays = tuple(result) if isinstance(result, tuple) else (result,)
    if not all(map(trees.is_numeric, arrays)):
        raise TypeError(
            "predict must return an array, or a tuple or a dict of arrays, but it returned "
            f"{result!r:.80}."
        )
    return arrays


@jax.jit
def added(one: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, one, other)


@jax.jit
def norm(grads: Any) -> Any:
    # In half precision, the squares would overflow.
    wide = (g.astype(jnp.result_type(g, jnp.float32)) for g in jax.tree.leaves(grads))
    return jnp.sqrt(sum(jnp.sum(jnp.square(jnp.abs(grad))) for grad in wide))


@jax.jit
def clipped(grads: Any, max_norm: float) -> tuple[Any, Any]:
    """Return the gradients scaled down to *max_norm*, and their norm before."""
    before = norm(grads)
    scale = jnp.minimum(1, max_norm / (before + 1e-6))
    return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads), before


def _call(function: Callable[..., Any], params: Any, batch: Any, *others: Any) -> Any:
    try:
        return function(params, batch, *others)
    except KeyError as error:
        if isinstance(batch, dict):
            error.add_note(
                f"The batch has the columns {list(batch)}. Those of text are left out, because "
                "a jitted function takes only numbers."
            )
        raise

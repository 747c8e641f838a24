"""Jits a function of ours around one of the user's."""

import weakref
from collections.abc import Callable
from typing import Any

import jax

_JITTED: dict[tuple[object, int], Any] = {}


def jitted(outer: Callable[..., Any], inner: Callable[..., Any]) -> Any:
    """Return `outer(inner, ...)` jitted, and the same object for as long as *inner* lives.

    As a static argument, *inner* would stay in JAX's cache, with all the arrays it closes over.
    """
    key = outer, id(inner)
    if key not in _JITTED:
        reference = weakref.ref(inner)

        def call(*arguments: Any) -> Any:
            return outer(reference(), *arguments)

        call.__name__ = outer.__name__
        _JITTED[key] = jax.jit(call)
        weakref.finalize(inner, _JITTED.pop, key)
    return _JITTED[key]

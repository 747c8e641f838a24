"""Makes sure that a check was given a way to build its subject anew."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def check_factory(factory: Any, noun: str, is_one: Callable[[Any], bool], example: str) -> str:
    """Return the name of the class that *factory* builds."""
    remedy = f"Give a function that builds a new {noun}, as in {example}."
    if not callable(factory) or (is_one(factory) and not isinstance(factory, type)):
        raise TypeError(
            f"Each run needs a {noun} of its own, as after a kill, but factory is "
            f"{'a single' if is_one(factory) else 'of type'} {type(factory).__name__}. {remedy}"
        )
    try:
        with suppress(ValueError):  # a built-in without a signature
            inspect.signature(factory).bind()
    except TypeError as error:
        raise TypeError(f"factory is called without arguments ({error}). {remedy}") from None
    first = factory()
    if isinstance(first, type) or not is_one(first):
        raise TypeError(f"factory returned {first!r:.80}, which is not a {noun}. {remedy}")
    if factory() is first:
        raise ValueError(
            f"factory returned the same {type(first).__name__} twice, so it would remember what "
            f"a kill makes it forget. {remedy}"
        )
    return type(first).__name__

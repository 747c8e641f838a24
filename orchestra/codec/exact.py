"""Compares plain data quickly. Unlike JSON or ==, it tells NaN from None and 1 from 1.0."""

from typing import Any

import msgspec
from xxhash import xxh3_128_intdigest

_exact_bytes = msgspec.msgpack.Encoder().encode


def digest(value: Any) -> int | None:
    """Return None for what has none, such as an int of 65 bits."""
    try:
        return xxh3_128_intdigest(_exact_bytes(value))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def are_same(one: Any, other: Any) -> bool:
    """In doubt, they are not."""
    return (first := digest(one)) is not None and first == digest(other)

"""Strict JSON that still carries NaN and the infinities, as `{"$float": "nan"}`."""

import json
import math
from itertools import chain
from typing import Any

import msgspec

from orchestra.codec._plain import JSON_SCALARS
from orchestra.errors import UnstorableError

_FLOAT = "$float"
_LITERAL = "$literal"
# Copying and comparing recurse, and Python's stack has room for about twice as many levels.
_NESTING = frozenset({list, dict})
_DEEPEST = 200
_NEVER_TAGGED = JSON_SCALARS - {float}

encode_finite = msgspec.json.Encoder().encode
"""The fast path, only for data known to hold no NaN or infinity: msgspec writes those as null."""


def encode(plain: Any) -> bytes:
    tagged = _tagged(plain)
    try:
        text = encode_finite(tagged)
    except UnicodeEncodeError:  # a lone surrogate, as in an undecodable file name
        text = json.dumps(tagged, separators=(",", ":")).encode()
    if _is_too_deep(tagged, text):
        raise UnstorableError(f"Cannot store data that nests over {_DEEPEST} levels. Flatten it.")
    return text


def decode(text: bytes) -> Any:
    """Read what `encode` wrote. Anything else is a ValueError."""
    try:
        try:
            tagged = msgspec.json.decode(text)
        except msgspec.DecodeError:
            tagged = json.loads(text)
        if _is_too_deep(tagged, text):
            raise ValueError(f"it nests over {_DEEPEST} levels")
        return _untagged(tagged) if b'{"$' in text else tagged
    except (RecursionError, TypeError, OverflowError) as error:
        raise ValueError(f"malformed JSON: {error}") from error


def differing(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Return the items of *new* that *old* lacks or has with another value. NaN equals NaN."""
    return {
        key: value
        for key, value in new.items()
        if key not in old or (value != old[key] and encode(value) != encode(old[key]))
    }


def _is_too_deep(value: Any, text: bytes) -> bool:
    if len(text) <= 2 * _DEEPEST or text.count(b"[") + text.count(b"{") <= _DEEPEST:
        return False
    level: list[Any] = [[value]]
    for _ in range(_DEEPEST + 1):
        items = [*chain.from_iterable(e.values() if type(e) is dict else e for e in level)]
        if _NESTING.isdisjoint(map(type, items)):
            return False
        level = [item for item in items if type(item) in _NESTING]
    return True


def _tagged(value: Any) -> Any:
    if type(value) in _NEVER_TAGGED:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {_FLOAT: repr(value)}
    if isinstance(value, msgspec.Struct):
        return _tagged(msgspec.structs.asdict(value))
    if isinstance(value, list | tuple):
        return [_tagged(item) for item in value]
    if isinstance(value, dict):
        items = {key: _tagged(item) for key, item in value.items()}
        looks_like_tag = len(items) == 1 and (_FLOAT in items or _LITERAL in items)
        return {_LITERAL: list(*items.items())} if looks_like_tag else items
    return value


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_FLOAT}:
        return float(value[_FLOAT])
    if value.keys() == {_LITERAL}:
        key, item = value[_LITERAL]
        return {key: _untagged(item)}
    return {key: _untagged(item) for key, item in value.items()}

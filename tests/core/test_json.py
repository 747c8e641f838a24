import json
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from orchestra.codec import strict_json

texts = st.text(max_size=5) | st.sampled_from(["$float", "$literal", "nan", '{"$', "\udcff", "\n"])
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@given(value=plain)
@example(value=[math.nan, math.inf, -math.inf, -0.0, 1e22, 5e-324, 2**64, -(2**200)])
@example(value={"$literal": {"$float": math.nan}})
@example(value=["\udcff", {"$float": "inf"}, math.inf])
def test_plain_data_comes_back_from_one_line_of_strict_json(value):
    encoded = strict_json.encode(value)
    assert repr(strict_json.decode(encoded)) == repr(
        value
    )  # repr tells 1 from 1.0, and matches NaN
    assert b"\n" not in encoded
    json.loads(encoded.decode(), parse_constant=pytest.fail)


def test_the_stored_form_of_a_number_that_is_not_finite_is_fixed():
    assert json.loads(strict_json.encode([math.nan, math.inf, -math.inf])) == [
        {"$float": "nan"},
        {"$float": "inf"},
        {"$float": "-inf"},
    ]


@pytest.mark.parametrize(
    "text",
    [b"", b"{", b"\xff", b'{"$float":[]}', b'{"$float":"x"}', b'{"$literal":3}', b"[" * 100_000],
    ids=lambda text: repr(text[:16]),
)
def test_malformed_text_is_a_value_error(text):
    with pytest.raises(ValueError):  # noqa: PT011
        strict_json.decode(text)


def test_differing_finds_new_and_changed_items_and_takes_nan_for_unchanged():
    old = {"same": 1, "nan": [float("nan")], "changed": 1, "gone": 1}
    new = {"same": 1, "nan": [float("nan")], "changed": 2, "added": None}
    assert strict_json.differing(new, old) == {"changed": 2, "added": None}

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from orchestra.codec import strict_json
from orchestra.codec.arrays import fingerprint
from orchestra.codec.packing import Packer, pack, unpack
from orchestra.errors import ResumeError, UnstorableError

texts = st.text(max_size=4) | st.sampled_from(["$tuple", "$array", "$dict", "$float", "$"])
keys = texts | st.integers() | st.none() | st.tuples(st.integers(), texts)
dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes()
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    st.binary(max_size=4) | st.just(Path("a/b")),
    st.lists(keys, max_size=3).map(Counter),
    arrays | arrays.map(np.transpose),
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    deques = st.builds(deque, lists, st.none() | st.integers(0, 4))
    return lists | lists.map(tuple) | deques | dicts | dicts.map(OrderedDict)


values = st.recursive(leaves, containers, max_leaves=6)


def exactly(value):
    """Return something that is equal only for the same types, order and contents."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [exactly(item) for item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [exactly(item) for item in value]
    return repr(value)


def through_json(packed):
    return strict_json.decode(strict_json.encode(packed))


@given(value=values)
@example(value={"$tuple": [1]})
@example(value=[np.str_(""), np.bytes_(b"a"), np.arange(6)[::-2]])
def test_a_value_comes_back_with_its_types(value):
    assert exactly(unpack(through_json(pack(value, "value")))) == exactly(value)


@given(value=values, inline_bytes=st.sampled_from([0, 8]))
def test_a_value_comes_back_when_its_arrays_were_set_aside(value, inline_bytes):
    packer = Packer(inline_bytes)
    packed = through_json(packer.pack(value, "value"))
    assert exactly(unpack(packed, packer.arrays)) == exactly(value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.T, lambda t: t[1, 1], lambda t: t[:0], lambda t: t[:1, 1]],
    ids=["whole", "transposed", "0-d", "empty", "strided"],
)
def test_a_tensor_comes_back_in_any_layout(dtype, view):
    tensor = view(torch.arange(6).reshape(2, 3).to(dtype))
    assert exactly(unpack(through_json(pack(tensor, "value")))) == exactly(tensor)


def test_plain_data_stays_readable():
    plain = {"best": 0.5, "history": [1, None, {"name": "a"}]}
    assert pack(plain, "value") == plain


def test_neither_the_original_nor_an_unpacked_copy_can_change_what_was_packed():
    value = {"list": [1], "array": np.zeros(2)}
    packed = pack(value, "value")
    for each in value, unpack(packed):
        each["list"].append(2)
        each["array"] += 1
    assert exactly(unpack(packed)) == exactly({"list": [1], "array": np.zeros(2)})


def test_an_array_that_was_set_aside_and_is_missing_is_a_resume_error():
    with pytest.raises(ResumeError, match=r"shape \[3\]"):
        unpack(Packer(0).pack(np.zeros(3), "value"))


@pytest.mark.parametrize(
    "value", [object(), print, {1}, defaultdict(list), np.array([None]), np.zeros(1, "i4,i4")]
)
def test_what_would_need_a_pickle_is_refused_with_its_path(value):
    with pytest.raises(UnstorableError, match=r"state\['a'\]\[1\]"):
        pack({"a": (0, value)}, "state")


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: torch.tensor(1.5), "2094dba09f5a63ac"),
        (lambda: torch.arange(6).view(2, 3).T, "b6d60103859ccc01"),
        (lambda: torch.nn.Parameter(torch.ones(2)), "996f3eb39677c19e"),
        (lambda: torch.tensor([1 + 2j]).conj().imag, "f9deb4d980093f81"),
        (lambda: {"é": torch.arange(4)[1:], "a": [{1: torch.empty(0, 3)}]}, "837ef5612621dc5e"),
    ],
)
def test_fingerprints_are_those_that_released_states_hold(build, expected):
    assert fingerprint(build()) == expected

"""A non-tensor value comes back equal, and its bytes never run code (G9)."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict

from trl_shared import SharedReplayBuffer
from trl_shared.rows.backend import TORCH

CODEC = TORCH.values
SHAPES = st.sampled_from([(), (0,), (1,), (2, 0), (2, 3)])
KEYS = st.text(max_size=6) | st.integers() | st.sampled_from(["tuple", "dict", "array", (1, "a")])
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers()),
    *(st.text(), st.binary()),
    st.builds(np.full, SHAPES.filter(len), st.integers(0, 9), st.sampled_from(["?", ">u4", "c8"])),
    st.lists(st.sampled_from(["a", "é☃"])).map(np.array),
    st.builds(torch.ones, SHAPES, dtype=st.sampled_from([torch.bool, torch.bfloat16, torch.int64])),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(VALUES)
def test_value_comes_back(value):
    assert repr(CODEC.decode(CODEC.encode(value, ()))) == repr(value)


@given(VALUES, st.data())
def test_altered_bytes_give_a_value_or_say_that_they_are_damaged(value, data):
    encoded = bytearray(CODEC.encode([value, ()], ()))
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, len(encoded) - 1))
        encoded[place] = data.draw(st.sampled_from(b'"[]{},:019O<\xff'))
    with contextlib.suppress(OSError):
        CODEC.decode(bytes(encoded))


@pytest.mark.parametrize(
    "encoded",
    [
        b't{"array":["|O",[1],{"bytes":"AAAAAAAAAAA="}]}',
        b't{"array":["|u1",[1],99999999999999]}',
        b't{"tensor":["load",[1],{"array":["|u1",[1],{"bytes":"AA=="}]}]}',
        b't{"eval":"1"}',
        b"t" + b"[" * 100_000,
    ],
    ids=["pointers", "huge", "no dtype", "no tag", "deep"],
)
def test_bytes_that_no_writer_makes_are_damage(encoded):
    with pytest.raises(OSError, match="damaged"):
        CODEC.decode(encoded)


def test_info_with_arrays_in_a_buffer():
    rb, info = SharedReplayBuffer(4), {"mask": np.ones(3, "i1"), 7: (torch.ones(2), None)}
    rb.add(TensorDict(reward=0.0, info=NonTensorData(info)))
    assert repr(rb.sample(1)["info"][0]) == repr(info)
    with pytest.raises(TypeError, match="'info' holds a range, which only a pickle"):
        rb.add(TensorDict(reward=0.0, info=NonTensorData({"steps": range(3)})))

"""The native check of a write stores what the slow path would, or leaves the value to it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from trl_shared import SharedReplayBuffer
from trl_shared._native import core
from trl_shared.layout.layout import BatchForm
from trl_shared.numpy.rows import ArrayLayout
from trl_shared.ring import schema
from trl_shared.ring.schema import Settings
from trl_shared.rows.layout import TensorLayout

DTYPES = st.sampled_from("?bBhHiIlLefdF")
SHAPES = st.lists(st.integers(1, 2), max_size=3).map(tuple)
LAYOUTS = pytest.mark.parametrize("cls", [ArrayLayout, TensorLayout])


def layout_of(cls, dtype, shape):
    return cls.infer({"x": np.zeros(shape, dtype)}, Settings(1), BatchForm(False, labelled=True))


@LAYOUTS
@settings(max_examples=600)
@given(DTYPES, SHAPES, DTYPES, st.booleans(), st.data())
def test_it_agrees_with_the_slow_path(cls, stored, shape, dtype, batched, data):
    given_shape = (2,) * batched + data.draw(st.just(shape) | SHAPES)
    value = data.draw(arrays.arrays(dtype, given_shape))
    forms = [value, value.T.copy().T, value.astype(value.dtype.newbyteorder())]
    forms += [value[()], value.item()] if not value.ndim else []
    forms += [torch.from_numpy(value.copy())] if cls is TensorLayout else []
    layout, row = layout_of(cls, stored, shape), {"x": data.draw(st.sampled_from(forms))}
    if found := layout.fast_match(row, batched, None):
        _owners, (address,), count = found
        (expected,), rows = layout.columns_of(row, BatchForm(batched))
        expected = layout.backend.to_numpy(expected)
        written = np.frombuffer(core.view(address, expected.nbytes), stored)
        assert count == rows
        assert np.array_equal(written, expected.ravel(), equal_nan=True)


@LAYOUTS
@pytest.mark.parametrize(
    ("value", "dtype", "shape"),
    [
        (np.ones(3), "f", (3,)),
        (0.5, "f", (1,)),
        (np.float64("-inf"), "f", ()),
        (True, "?", (1,)),
        (np.True_, "f", ()),
        (7, "B", ()),
        (np.ones((1, 2), "i"), "l", (2,)),
        (np.frombuffer(bytes(8)), "d", (1,)),
    ],
)
def test_it_takes_what_environments_give(cls, value, dtype, shape):
    assert layout_of(cls, dtype, shape).fast_match({"x": value}, False, None)


@LAYOUTS
@settings(max_examples=400)
@given(DTYPES, SHAPES, st.data())
def test_list_of_rows_is_stored_as_each_row_alone_would_be(cls, stored, shape, data):
    values = arrays.arrays(st.just(stored) | DTYPES, st.just(shape) | st.just(shape) | SHAPES)
    values |= values.map(lambda array: array.item() if array.size == 1 else array)
    layout, rows = (
        layout_of(cls, stored, shape),
        data.draw(st.lists(values, min_size=1, max_size=3)),
    )
    rows, size = [{"x": value} for value in rows], layout.schema.widths[0]
    alone, together = (
        [layout.fast_match(row, False, None) for row in rows],
        layout.fast_match(rows, True, None),
    )
    assert bool(together) == all(alone)
    if together:
        expected = b"".join(core.view(address, size) for _, (address,), _ in alone)
        assert (core.view(*together[1], len(expected)).tobytes(), together[2]) == (
            expected,
            len(rows),
        )


@pytest.mark.parametrize("odd", [{}, {"x": 1.0, "y": 1.0}, {"y": 1.0}, {"x": None}, (1.0,), None])
def test_list_with_one_odd_row_is_left_to_the_slow_path(odd):
    layout = layout_of(ArrayLayout, "f", ())
    assert layout.fast_match([{"x": 1.0}] * 3, True, None)
    assert layout.fast_match([{"x": 1.0}, {"x": 1.0}, odd], True, None) is None


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["f", "f", "f", "tensor", "d"]), min_size=1, max_size=12))
def test_list_of_long_rows_is_stacked_as_it_is_staged(kinds):
    """The list may be longer than the ring, or than one operation."""
    values = np.arange(100 * len(kinds)).reshape(-1, 100)
    rows = [
        {"x": torch.tensor(row).float() if kind == "tensor" else row.astype(kind), "first": row[0]}
        for row, kind in zip(values, kinds, strict=True)
    ]
    for piece in (1000, schema.PIECE_BYTES):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(schema, "PIECE_BYTES", piece)
            rb = SharedReplayBuffer(8)
            rb.add({"x": np.zeros(100, "f"), "first": np.int64(0)})
            stored = rb[rb.extend(rows)[-8:]]
        assert stored["x"].tolist() == values[-8:].tolist()
        assert stored["first"].tolist() == values[-8:, 0].tolist()
    _, (address, _), _ = rb.storage._rows.layout.fast_match(rows, True, None, True)
    assert bool(address >> 63) == (len(kinds) > 1 and "d" not in kinds)


def test_list_of_long_rows_gives_its_priorities():
    rb, errors = (
        SharedReplayBuffer(400, ndim=2, dim_extend=0),
        np.arange(1, 201, dtype="f").reshape(2, 100),
    )
    rb.add({"td_error": errors[0]})
    rb.extend([{"td_error": row} for row in errors])
    assert rb.storage._rows.store.running_maximum() == 200

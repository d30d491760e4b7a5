"""G5: data as users pass it gives the same rows as clean tensors; bad data changes nothing."""

import collections
import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, attach

X = torch.tensor([[1.0, 2.0], [1.0, 2.0]])
READ_ONLY = X.numpy().copy()
READ_ONLY.flags.writeable = False

SAME_AS_X = {
    "float64": X.double(),
    "bfloat16": X.bfloat16(),
    "integers": X.long(),
    "transposed": X.T.contiguous().T,
    "expanded": X[0].expand(2, 2),
    "offset": torch.cat([X * 0, X])[2:],
    "requires grad": X.clone().requires_grad_() * 1,
    "parameter": torch.nn.Parameter(X),
    "negated view": (-X)._neg_view(),
    "sparse": X.to_sparse(),
    "numpy": X.numpy(),
    "numpy float64": X.double().numpy(),
    "numpy reversed": X.flip(1).numpy()[:, ::-1],
    "numpy fortran": np.asfortranarray(X.numpy()),
    "numpy broadcast": np.broadcast_to(X[0].numpy(), (2, 2)),
    "numpy read-only": READ_ONLY,
    "numpy big-endian": X.numpy().astype(">f4"),
    "lists": X.tolist(),
    "tuples of ints": ((1, 2), (1, 2)),
    "list of arrays": list(X.numpy()),
    "list of tensors": [X[0].clone().requires_grad_(), X[1].numpy()],
}


@pytest.mark.filterwarnings("error", "ignore:.*is a tuple of 2 items")
@pytest.mark.parametrize("form", SAME_AS_X)
def test_ordinary_input(form):
    rb, value = SharedReplayBuffer(8), SAME_AS_X[form]
    rb.extend({"x": X * 0})
    rb.extend({"x": value})
    rb.extend(_plain_tensordict(value))
    rb["x"] = rb["x"]
    rb[:2] = {"x": value}
    assert_same(rb["x"], X.repeat(3, 1))


def _plain_tensordict(value):
    return TensorDict(x=value if isinstance(value, torch.Tensor) else X, batch_size=[2])


def test_usual_batches_take_the_native_check():
    rb, data = SharedReplayBuffer(8), batch([1, 2])
    rb.extend(data)
    fast_match = rb.storage._rows.layout.fast_match
    for usual in (data, data.to_dict(), data.numpy(), dict(data.items(True, True))):
        _, addresses, rows = fast_match(usual, True, ("index",))
        stored = data.exclude("index").values(True, True)
        assert (addresses, rows) == ([tensor.data_ptr() for tensor in stored], 2)
    assert fast_match(data, True, None) is None


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.data())
def test_any_view_is_stored_as_its_values(shape, data):
    base = torch.arange(200.0)
    strides = data.draw(st.tuples(*[st.integers(0, 9)] * len(shape)))
    view = base.as_strided(shape, strides, data.draw(st.integers(0, 9)))
    rb = ReplayBuffer(storage=SharedStorage(len(view)))
    rb.extend(torch.zeros(shape))
    rb.extend(view)
    assert torch.equal(rb[:], view)


def test_conjugated_view():
    rb, x = SharedReplayBuffer(4), torch.tensor([1 + 2j])
    for _ in range(2):
        rb.extend(TensorDict(x=x.conj(), batch_size=[1]))
    assert rb["x"].tolist() == [1 - 2j] * 2


def test_dicts_lists_and_tuples_give_the_same_rows():
    fields = "id", "observation", ("next", "observation"), ("next", "done")
    clean = batch([1, 2])
    arrays = tuple(clean[key].numpy() for key in fields)
    tuples = [tuple(array[row].tolist() for array in arrays) for row in range(2)]
    dicts = [dict(zip(fields, row, strict=True)) for row in tuples]
    backwards = dict(reversed(clean.to_dict().items()))
    forms = [clean, arrays, tuples, dicts, backwards, list(clean.unbind(0)), clean.numpy()]
    for first in forms:
        rb = SharedReplayBuffer(32, fields=fields)
        for form in (first, *forms):
            rb.extend(form)
        rb.add(tuples[0])
        rb.add(dicts[1])
        assert_same(rb[:].exclude("index"), batch([1, 2] * 9))


def test_fields_are_kept_for_whoever_attaches():
    SharedReplayBuffer(4, name="run", fields=["a", ("b", "c")]).add((1, 2.5))
    attach("run").add((2, 0))
    SharedReplayBuffer(4, name="run").add((3, True))
    attach("run", fields=[("b", "c"), "a"]).add((0.5, 4))
    assert attach("run")[:].exclude("index").to_dict()["b"]["c"].tolist() == [2.5, 0, 1, 0.5]
    with pytest.raises(ValueError, match="3 items, but fields names 2"):
        attach("run").extend([(1, 2), (1, 2, 3)])


def test_python_numbers_get_torchs_dtypes_and_lose_nothing_later():
    rb = SharedReplayBuffer(4)
    rb.extend(
        [{"f": 0, "i": 1, "b": True, "d": np.float64(1)}, {"f": 0.5, "i": 1, "b": False, "d": 1}]
    )
    rb.add({"f": 1, "i": 2**62 + 1, "b": np.True_, "d": 0.1})
    assert [rb[key].dtype for key in "fibd"] == [
        torch.float32,
        torch.int64,
        torch.bool,
        torch.float64,
    ]
    assert (rb["i"][2].item(), rb["d"][2].item()) == (2**62 + 1, 0.1)


def test_transform_does_not_round_python_floats():
    rb = SharedReplayBuffer(4, transform=lambda data: data)
    rb.add({"x": np.float64(1)})
    rb.add({"x": 0.1})
    assert rb["x"].tolist() == [1, 0.1]


def test_named_tuples_go_by_their_names_and_tuples_edit_too():
    rb = SharedReplayBuffer(4, fields=("b", "a"))
    rb.extend([collections.namedtuple("Row", "a b")(1, 2)] * 2)
    rb[1] = (3, 4)
    assert (rb["a"].tolist(), rb["b"].tolist()) == ([1, 4], [2, 3])


def test_whoever_attaches_reads_batches_as_the_creator_does():
    SharedReplayBuffer(8, name="run", ndim=2, dim_extend=0)
    assert attach("run").dim_extend == SharedReplayBuffer(8, name="run", ndim=2).dim_extend == 0
    assert attach("run", dim_extend=1).dim_extend == 1


def altered(key, value):
    data = batch([8, 9]).to_dict()
    (data["next"] if key == "done" else data)[key] = value
    return data


BAD = {
    "missing key": (batch([8, 9]).exclude(("next", "done")), KeyError, r"\('next', 'done'\)"),
    "missing branch": (batch([8, 9]).exclude("next"), KeyError, "'next'"),
    "extra key": (batch([8, 9]).set("extra", torch.ones(2)), KeyError, "'extra'"),
    "extra nested key": (batch([8, 9]).set(("next", "index"), torch.ones(2)), KeyError, "'index'"),
    "renamed key": (batch([8, 9]).rename_key_("id", "index"), KeyError, "'id'"),
    "wrong shape": (batch([8, 9], width=4), ValueError, r"'observation' has shape \(2, 4\)"),
    "broadcastable row": (batch([8, 9], width=1), ValueError, r"stores \(3,\) per row"),
    "broadcastable batch": (altered("observation", torch.ones(1, 3)), ValueError, "'observation'"),
    "transposed": (altered("observation", torch.ones(3, 2)), ValueError, "'observation'"),
    "scalar": (altered("observation", 1.0), ValueError, "'observation'"),
    "one row": (batch(8), ValueError, r"'id'.*add\(\)"),
    "float for int": (batch([8, 9]).set("id", torch.ones(2)), TypeError, "'id' has dtype"),
    "int for bool": (altered("done", [[0], [2]]), TypeError, "'done'"),
    "complex for float": (altered("observation", np.ones((2, 3)) * 1j), TypeError, "'observation'"),
    "float overflow": (altered("observation", np.full((2, 3), 1e39)), ValueError, "not fit"),
    "int overflow": (altered("id", np.full(2, 2**63, np.uint64)), ValueError, "'id'"),
    "huge int": (altered("id", [1, 2**70]), ValueError, "'id'"),
    "ragged list": (
        altered("observation", [[1.0] * 3, [1.0]]),
        ValueError,
        "'observation' is ragged",
    ),
    "ragged rows": ([batch(8), batch(9, width=2)], ValueError, "'observation' is ragged"),
    "row lacks a key": ([batch(8), batch(9).exclude("id")], KeyError, "'id'"),
    "text": (batch([8, 9]).set("id", "text"), TypeError, "'id'"),
    "list of text": (altered("id", ["a", "b"]), TypeError, "'id'"),
    "none": (altered("id", None), TypeError, "'id'"),
    "masked": (altered("id", np.ma.masked_array([1, 2], [0, 1])), TypeError, "'id'"),
    "nested tensor": (
        altered("observation", torch.nested.nested_tensor([X[0], X[0, :1]], layout=torch.jagged)),
        ValueError,
        "ragged",
    ),
    "meta": (batch([8, 9]).to("meta"), TypeError, "'id'"),
    "branch for leaf": (altered("id", {"a": [1, 2]}), TypeError, "'id'"),
    "leaf for branch": (batch([8, 9]).set("next", torch.ones(2)), TypeError, "'next'"),
    "key twice": ({**batch([8, 9]).to_dict(), ("next", "done"): 1}, KeyError, "'next'"),
    "tuple without fields": ((1, 2), TypeError, "fields="),
    "no memory": (
        batch([8, 9]).set("id", torch._efficientzerotensor(2, dtype=torch.int64)),
        TypeError,
        "memory",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_batch_names_its_key_and_changes_nothing(case):
    rb, (data, error, message) = SharedReplayBuffer(3, new_keys="error"), BAD[case]
    rb.extend(batch([1, 2, 3]))
    before = rb.storage._rows.store.state()
    with pytest.raises(error, match=message):
        rb.extend(data)
    assert (ids_in(rb[:]), rb.storage._rows.store.state()) == ([1, 2, 3], before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda rb: rb.__setitem__(slice(None), batch(9)),
        lambda rb: rb.__setitem__(slice(None), batch([9])),
        lambda rb: rb.__setitem__(0, batch(9).set(("next", "done"), [0.5])),
        lambda rb: rb.__setitem__(0, batch(9).set("extra", 1)),
        lambda rb: rb.__setitem__("extra", torch.ones(3)),
        lambda rb: rb.__setitem__("index", torch.arange(3)),
        lambda rb: rb.set_("id", 0),
        lambda rb: rb.set_at_("observation", 0.0, (0, slice(None))),
        lambda rb: rb.update_({"id": [7, 8, 9], "observation": torch.ones(3)}),
        lambda rb: rb.update_if_present(index=[0], generation=[0], patch={"id": [1.5]}),
        lambda rb: rb.update_if_present(index=[0], generation=[0], patch={"id": [9], "x": [1]}),
        lambda rb: rb.update_if_present(index=[0, 1], generation=[0, 0], patch={"id": [9]}),
        lambda rb: rb.update_if_present(index=[0, 1], generation=[0], patch={"id": [9, 9]}),
        lambda rb: rb.update_if_present(index=[0], generation=[0], patch={}, version=1),
    ],
)
def test_bad_edit_changes_nothing(edit):
    rb = SharedReplayBuffer(3, new_keys="error")
    rb.extend(batch([1, 2, 3]))
    with pytest.raises((KeyError, TypeError, ValueError)):
        edit(rb)
    assert ids_in(rb[:]) == [1, 2, 3]


def test_update_with_versions_is_refused_rather_than_split(monkeypatch):
    monkeypatch.setattr("trl_shared.ring.schema.PIECE_BYTES", 16)
    rb = SharedReplayBuffer(3)
    rb.extend(batch([1, 2, 3]))
    with pytest.raises(ValueError, match="can hold 2 such records"):
        rb.update_if_present(
            index=[0, 1, 2], generation=[0] * 3, patch={}, version_key="id", version=9
        )
    assert ids_in(rb[:]) == [1, 2, 3]


def nested(depth):
    data = torch.ones(2)
    for _ in range(depth):
        data = {"a": data}
    return data


def cyclic():
    data = {}
    data["a"] = data
    return data


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: {"a": [1, 2], "b": [1, 2, 3]}, "'b' has shape"),
        (lambda: {"a": [1, 2], "b": [object(), None]}, "'b'"),
        (lambda: {1: [1, 2]}, "use strings"),
        (lambda: TensorDict(a=torch.ones(2)), "batch_size"),
        (lambda: TensorDict(batch_size=[2]), "1 to 4,096 tensors"),
        (lambda: dict.fromkeys(map(str, range(100_000)), torch.ones(2)), "4,096 tensors"),
        (lambda: nested(33), "32 levels"),
        (cyclic, "32 levels"),
    ],
)
def test_bad_first_batch_fixes_no_schema(make_data, message):
    rb = SharedReplayBuffer(3)
    with pytest.raises((TypeError, ValueError), match=message):
        rb.extend(make_data())
    rb.extend(batch([1]))
    assert ids_in(rb[:]) == [1]


@pytest.mark.parametrize("data", [nested(32), dict.fromkeys(range(4096), torch.ones(2))])
def test_data_at_the_limits(data):
    rb = ReplayBuffer(storage=SharedStorage(2))
    rb.extend(data)
    assert_same(rb[:], data)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"max_size": size} for size in (0, -1, 2.5, "8", None, True, 2**41, math.inf, math.nan)),
        *(
            {"ndim": 0},
            {"ndim": 9},
            {"device": "gpu"},
            {"new_keys": "drop"},
            {"optional": 3},
            {"dtypes": {"x": str}},
            {"scratch_dir": "."},
        ),
        *({"fields": fields} for fields in ("ab", (), ("a", "a"), ("a", 1), ("index",))),
        *({"prefetch": 2}, {"sampler": 3}, {"typo": 1}),
    ],
    ids=str,
)
def test_bad_arguments_make_nothing(shared_dir, arguments):
    with pytest.raises((TypeError, ValueError)):
        SharedReplayBuffer(**{"max_size": 8, "name": "run", **arguments})
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("size", [1e3, np.int32(1000), torch.tensor(1000)])
def test_capacity_as_users_write_it(size):
    assert SharedStorage(size).max_size == 1000


INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint32, torch.int64, torch.uint64]
FLOATS = [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32]


def stored_or_refused(dtype, value):
    rb = ReplayBuffer(storage=SharedStorage(1))
    rb.add(torch.zeros((), dtype=dtype))
    try:
        rb.add(value)
    except ValueError:
        return None
    return rb[0].item()


@given(st.sampled_from(INTEGERS), st.integers(-300, 300) | st.integers(-(2**63), 2**64 - 1))
def test_integer_is_stored_exactly_or_refused(dtype, value):
    fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    assert stored_or_refused(dtype, value) == (value if fits else None)


@given(st.sampled_from(FLOATS), st.integers(-300, 300) | st.integers(-(2**63), 2**63 - 1))
def test_integer_in_a_float_column_is_exact_or_refused(dtype, value):
    is_exact = torch.tensor(float(value), dtype=torch.float64).to(dtype).item() == value
    assert stored_or_refused(dtype, value) == (value if is_exact else None)


@given(st.sampled_from(FLOATS), st.floats())
def test_float_rounds_but_never_overflows(dtype, value):
    stored, limits = stored_or_refused(dtype, value), torch.finfo(dtype)
    if math.isnan(value):
        assert math.isnan(stored)
    elif math.isinf(value):
        assert stored == (None if dtype is torch.float8_e4m3fn else value)
    elif abs(value) > limits.max:
        assert stored is None
    else:
        assert stored == pytest.approx(value, rel=limits.eps, abs=limits.tiny)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_integer_among_rows_of_narrow_floats_stays_whole(dtype):
    rb = SharedReplayBuffer(2)
    rb.add({"x": np.float64(0)})
    rb.extend([{"x": torch.tensor(2**24 + 1)}, {"x": torch.tensor(0.5, dtype=dtype)}])
    assert rb["x"].tolist() == [0.5, 2**24 + 1]


def test_keys_and_indices_in_their_rarer_forms():
    rb = SharedReplayBuffer(4, ndim=2)
    rb.extend(batch([[0, 1], [2, 3]]))
    assert torch.equal(rb[("id",)], rb["id"])
    index, patch = (np.array([0]), np.array([1])), {"id": torch.tensor([9])}
    assert rb.update_if_present(index=index, generation=[0], patch=patch).updated_count == 1
    with pytest.raises(KeyError, match="keys_to_update has 'next'"):
        rb.update_({"id": rb["id"]}, keys_to_update=["next"])

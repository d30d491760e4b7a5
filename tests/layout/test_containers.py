"""What a row can be: every dtype, and every container that TorchRL's storages take."""

import collections
import dataclasses
import json
import resource

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorClass, TensorDict, lazy_stack, tensorclass
from torch.utils import _pytree
from torchrl.data import ReplayBuffer

from tests.processes import output_of
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, attach, unlink
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Column, Schema, Settings
from trl_shared.rows import tensordict_private

ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPES = sorted((dtype for dtype in ALL_DTYPES if not str(dtype).startswith("torch.q")), key=str)

Step = collections.namedtuple("Step", "state reward")


@tensorclass
class Inner:
    x: torch.Tensor


class Outer(TensorClass):
    inner: Inner
    y: torch.Tensor
    unset: torch.Tensor = None


@dataclasses.dataclass
class Registered:
    x: torch.Tensor


_pytree.register_dataclass(Registered)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bytes(dtype):
    high = 2 if dtype is torch.bool else 256
    raw = torch.randint(high, (4, 6 * dtype.itemsize), dtype=torch.uint8)
    data, rb = raw.view(dtype), ReplayBuffer(storage=SharedStorage(8))
    rb.extend(data[:2, ::2])
    rb.extend([data[2, ::2], data[3, ::2]])
    rb[[1, 0]] = rb[:2]
    expected = raw.reshape(4, 6, -1)[[1, 0, 2, 3], ::2].reshape(4, -1).view(dtype)
    assert_same(rb[:], expected)


def leaves(rows):
    shapes = st.lists(st.integers(0, 3), max_size=2)
    return st.builds(
        lambda shape, dtype: (torch.rand(rows, *shape) * 99).to(dtype),
        shapes,
        st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float64]),
    )


def containers(children):
    return st.one_of(
        st.dictionaries(st.text(max_size=3) | st.integers(0, 3), children, min_size=1, max_size=3),
        st.tuples(children, st.lists(children, min_size=1, max_size=2)),
        st.builds(Step, children, children),
        st.builds(collections.OrderedDict, b=children, a=children),
    )


@given(st.recursive(leaves(3), containers, max_leaves=6))
def test_pytrees_round_trip(data):
    storage = SharedStorage(8, name="tree")
    try:
        rb, rows = (
            ReplayBuffer(storage=storage),
            [_pytree.tree_map(lambda x, i=i: x[i], data) for i in range(3)],
        )
        rb.extend(data)
        rb.add(rows[0])
        rb.extend(rows[1:])
        other = attach("tree")
        assert_same(other[:3], data)
        assert_same(other[3:], data)
        assert_same(other[-1], rows[2])
    finally:
        unlink("tree")


def test_tensorclasses_nested_and_in_other_containers(processes):
    def outer(x):
        return Outer(inner=Inner(x=x, batch_size=[2]), y=-x, batch_size=[2])

    x = torch.tensor([1.0, 2.0])
    rb = ReplayBuffer(storage=SharedStorage(4), batch_size=3)
    processes.call(rb.extend, (outer(x), TensorDict(held=outer(x), batch_size=[2]), Registered(x)))
    first, second, third = rb[:]
    for found in (first, second["held"]):
        assert (type(found), type(found.inner), found.unset) == (Outer, Inner, None)
        assert (found == outer(x)).all()
    assert torch.equal(third.x, x)
    assert rb.sample()[0].batch_size == (3,)


def test_class_is_never_imported_on_a_buffers_say_so(processes):
    ReplayBuffer(storage=SharedStorage(4, name="run")).add(Inner(x=torch.ones(1)))
    program = """
        import sys, pytest, trl_shared
        rb = trl_shared.attach("run")
        with pytest.raises(TypeError, match="test_containers:Inner.*import"):
            rb[0]
        assert "tests.layout.test_containers" not in sys.modules
        import tests.layout.test_containers
        print(type(rb[0]).__name__)
    """
    assert output_of(processes.program(program, warm=True)) == "Inner\n"


@pytest.mark.parametrize(
    ("column", "structure"),
    [
        (Column("float64", 1, (4,)), None),
        (Column("load", 1, ()), None),
        (Column("uint8", 1, ()), {"kind": "dict", "items": [["a", None], ["b", None]]}),
        (Column("uint8", 1, ()), {"kind": "dict", "items": [["a", None], ["a", None]]}),
        (
            Column("uint8", 1, ()),
            {"kind": "sequence", "class": "", "context": "exit()", "items": [None]},
        ),
        (Column("uint8", 1, ()), {"kind": "tensordict", "shape": [9], "items": [["a", None]]}),
        (Column("uint8", 1, ()), 7),
    ],
)
def test_schema_that_contradicts_itself_is_damage(column, structure):
    ring = LocalRing.open(Settings(4), "run")
    ring.define(Schema.fitted(ring.settings, (), (column,), json.loads(json.dumps(structure))))
    with pytest.raises(OSError, match="damaged"):
        attach("run")


def test_tensorclass_with_one_string_for_the_whole_batch():
    @tensorclass
    class Captioned:
        x: torch.Tensor
        text: str

    rb = ReplayBuffer(storage=SharedStorage(8))
    rb.extend(Captioned(x=torch.zeros(2), text="a", batch_size=[2]))
    assert list(rb[:].text) == ["a", "a"]


def test_lazy_stacks():
    rb = SharedReplayBuffer(8, new_keys="error")
    rb.extend(lazy_stack([batch(1).lock_(), batch(2)]))
    assert ids_in(rb[:]) == [1, 2]
    with pytest.raises(KeyError, match="'extra'"):
        rb.extend(lazy_stack([batch(3), batch(4).set("extra", 1)]))
    rb = SharedReplayBuffer(8, ndim=2)
    rb.extend(lazy_stack([batch([1, 2]), batch([3, 4])], 1))
    assert ids_in(rb[:]) == [[1, 3], [2, 4]]


def test_keys_stay_text(shared_dir):
    keys = [
        "a/b",
        ".",
        "..",
        "../../x",
        "with space",
        "é",
        "e\u0301",
        "Key",
        "key",
        "",
        "\0",
        "\udcff",
    ]
    data = TensorDict({key: {key: torch.full((2,), n)} for n, key in enumerate(keys)}, [2])
    data["empty"] = TensorDict(batch_size=[2])
    SharedReplayBuffer(4, name="run").extend(data)
    assert_same(attach("run")[:], data)
    names = {path.name for path in next(shared_dir.glob("*/columns-*")).iterdir()}
    assert names == {
        "meta.json",
        "edited",
        "priorities",
        "stamps",
        "streams",
        *map(str, range(len(keys))),
    }


def test_300_keys_with_128_descriptors(processes):
    def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        data = TensorDict({f"key {n}": torch.full((2,), n) for n in range(300)}, [2])
        SharedReplayBuffer(4, name="run").extend(data)
        return attach("run").sample(1)["key 299"].item()

    assert processes.call(run) == 299


def test_columns_are_memory_mapped_tensors():
    rb = SharedReplayBuffer(4)
    rb.extend(batch([1]))
    columns = rb.storage._storage
    rb.extend(batch([2, 3, 4]))
    assert ids_in(columns) == [1, 2, 3, 4]


def test_unchecked_constructor_matches_tensordicts_own():
    values, size = {"x": torch.zeros(2)}, torch.Size([2])
    assert vars(tensordict_private.new_tensordict(values, size)) == vars(
        TensorDict(values, size, "cpu")
    )

"""What a stock buffer saved with other storages, writers, samplers and containers."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass
from torchrl.data import (
    CompressedListStorage,
    ImmutableDatasetWriter,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    ReplayBufferEnsemble,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers import samplers

from tests.replay.rollouts import ids_of, rollouts
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, load

pytestmark = pytest.mark.filterwarnings("ignore:last_cursor is None")

N = torch.arange(5)


@tensorclass
class Labelled:
    value: torch.Tensor
    label: str
    unset: torch.Tensor = None


def filled(storage, *batches, kind=TensorDictReplayBuffer, **options):
    rb = kind(storage=storage, **options)
    for data in batches:
        rb.extend(data)
    return rb


def loaded(stock, folder, way, ndim=1, size=8):
    """A new shared buffer that has loaded `stock`."""
    kind = TensorDictReplayBuffer if isinstance(stock, TensorDictReplayBuffer) else ReplayBuffer
    ours = kind(storage=SharedStorage(size, ndim=ndim))
    saver, loader = (stock._storage, ours.storage) if "bare" in way else (stock, ours)
    if "state" in way:
        loader.load_state_dict(saver.state_dict())
    else:
        saver.dumps(folder)
        loader.loads(folder)
    return ours


@pytest.fixture(params=["folder", "bare folder", "state", "bare state"])
def way(request):
    return request.param


@pytest.mark.parametrize("shape", [(5,), (2, 3), (1, 2, 2), (2, 1)])
def test_part_of_a_storage_of_any_ndim(tmp_path, way, shape):
    ids, size = (
        torch.arange(torch.Size(shape).numel()).view(shape),
        6 * torch.Size(shape[1:]).numel(),
    )
    storage = LazyTensorStorage(size, ndim=len(shape))
    stock = filled(storage, batch(ids), kind=ReplayBuffer, dim_extend=0)
    assert ids_in(loaded(stock, tmp_path, way, len(shape), size).storage[:]) == ids.tolist()


@pytest.mark.parametrize(("ndim", "size", "count"), [(2, 18, 2), (1, 6, 8)])
def test_write_count_tells_lanes_from_a_full_ring_of_rollouts(tmp_path, ndim, size, count):
    """Both have the shape (6, 3), the length 6 and the cursor 2."""
    batches = torch.arange(3 * count).view(-1, 2, 3)
    stock = filled(LazyTensorStorage(size, ndim=ndim), *batches, kind=ReplayBuffer, dim_extend=0)
    stock.dumps(tmp_path)
    assert_same(load(tmp_path).storage[:], stock.storage[:])


def test_ndim_that_cannot_be_told_is_not_guessed(tmp_path):
    stock = filled(LazyTensorStorage(24, ndim=2), batch(N[:3, None] + N[:2]), kind=ReplayBuffer)
    stock.storage.dumps(tmp_path)
    with pytest.raises(ValueError, match="does not tell the ndim"):
        load(tmp_path)


@pytest.mark.parametrize("writer", [None, ImmutableDatasetWriter])
@pytest.mark.parametrize("way", ["folder", "state"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_storage_made_from_data(tmp_path, writer, way, ndim):
    ids = torch.arange(18).view(6, 3)
    stock = filled(TensorStorage(batch(ids), ndim=ndim), writer=writer and writer())
    assert ids_in(loaded(stock, tmp_path, way, ndim, 18).storage[:]) == ids.tolist()


@pytest.mark.parametrize("count", [5, 12])
def test_max_value_writer(tmp_path, count):
    writer = TensorDictMaxValueWriter(rank_key="id")
    stock = filled(LazyTensorStorage(8), batch(range(count)), writer=writer)
    assert ids_in(loaded(stock, tmp_path, "folder")[:]) == ids_in(stock[:])


@pytest.mark.parametrize("way", ["folder", "state"])
@pytest.mark.parametrize(
    ("make", "warns"),
    [
        (samplers.SamplerWithoutReplacement, False),
        (lambda: samplers.SliceSamplerWithoutReplacement(slice_len=2), False),
        (lambda: samplers.PrioritizedSliceSampler(8, 0.6, 0.4, slice_len=2), False),
        (samplers.StalenessAwareSampler, True),
        (lambda: samplers.StreamingSliceSampler(slice_len=2), True),
    ],
)
def test_samplers(tmp_path, way, make, warns):
    stock = filled(LazyTensorStorage(8), batch(N), batch(N + 5), sampler=make())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert ids_in(loaded(stock, tmp_path, way)[:]) == ids_in(stock[:])
    assert any("without the state of its sampler" in str(w.message) for w in warned) == warns


@pytest.mark.parametrize(("taken", "added"), [(0, 0), (4, 0), (4, 2), (3, 5), (6, 0)])
@pytest.mark.parametrize("in_memory", [False, True])
def test_queue_keeps_only_the_rows_not_yet_consumed(tmp_path, taken, added, in_memory):
    stock = filled(LazyTensorStorage(8), batch(range(6)), consume_after_n_samples=1)
    gone = ids_in(stock.sample(taken)) if taken else []
    if added:
        stock.extend(batch(range(6, 6 + added)))
    if in_memory:
        ours = SharedReplayBuffer(8, consume_after_n_samples=1)
        ours.load_state_dict(stock.state_dict())
    else:
        stock.dumps(tmp_path)
        ours = load(tmp_path)
    assert len(ours) == len(stock)
    left = [ids_in(ours.sample(1))[0] for _ in range(len(ours))]
    assert (sorted(left + gone), len(ours)) == ([*range(6 + added)], 0)


def test_queue_keeps_the_uses_that_each_row_has_left(tmp_path):
    stock = filled(LazyTensorStorage(8), batch(range(6)), consume_after_n_samples=3)
    given = [row for _ in range(5) for row in ids_in(stock.sample(2))]
    stock.dumps(tmp_path)
    ours = load(tmp_path, batch_size=1)
    assert len(ours) == len(stock)
    assert sorted(given + [ids_in(found)[0] for found in ours]) == sorted([*range(6)] * 3)


@pytest.mark.parametrize("kind", [ListStorage, LazyStackStorage, CompressedListStorage])
def test_lists_of_rows(tmp_path, kind):
    def rows(ids):
        return batch(ids).set("name", NonTensorStack(*(f"row {i}" for i in ids.tolist())))

    stock = filled(kind(8), rows(N), rows(N + 5))
    ours = loaded(stock, tmp_path, "state")
    for rb in (stock, ours):
        rb.extend(rows(N[:1] + 10))
    assert ids_in(ours[:]) == [ids_in(stock[slot]) for slot in range(8)]
    assert list(ours[:]["name"]) == [stock[slot]["name"] for slot in range(8)]


@pytest.mark.parametrize("data", [torch.rand(5, 2), batch(N).exclude("next")])
def test_compressed_list(tmp_path, way, data):
    stock = filled(CompressedListStorage(8), data, kind=ReplayBuffer)
    assert_same(loaded(stock, tmp_path, way)[:], data)


def test_compressed_list_with_a_bad_last_row_changes_nothing(tmp_path):
    filled(CompressedListStorage(8), N, kind=ReplayBuffer).dumps(tmp_path)
    os.truncate(tmp_path / "storage/compressed_data/4/data.memmap", 6)
    rb = filled(SharedStorage(8), -N, kind=ReplayBuffer)
    with pytest.raises(OSError, match="damaged"):
        rb.loads(tmp_path)
    assert_same(rb[:], -N)


@pytest.mark.parametrize(
    "data",
    [
        (N, (N + 1, {"x": N + 2})),
        {"a.b": N, "c": {"d.e": N + 1}},
        {3: N, 1: N + 1},
        {"a": N.bfloat16(), "none": torch.ones(5, 0)},
    ],
)
def test_pytrees_can_be_written_to_after_a_load(tmp_path, data):
    stock = filled(LazyTensorStorage(8), data, kind=ReplayBuffer)
    ours = loaded(stock, tmp_path, "folder")
    for rb in (stock, ours):
        rb.extend(data)
    assert_same(ours[:], stock[:])


def test_pytree_takes_the_keys_that_the_buffer_has(tmp_path):
    data = {"a/b": N, "0": N + 1}
    filled(LazyTensorStorage(8), data, kind=ReplayBuffer).dumps(tmp_path)
    ours = filled(SharedStorage(8), {key: -value for key, value in data.items()}, kind=ReplayBuffer)
    ours.loads(tmp_path)
    assert_same(ours[:], data)


def test_nested_batch_dimensions_and_dotted_keys(tmp_path, way):
    agents = TensorDict({"a.b": torch.rand(5, 2, 3)}, [5, 2])
    data = TensorDict({"team.red": agents, "c/d": N}, [5])
    stock = filled(LazyTensorStorage(8), data, kind=ReplayBuffer)
    assert_same(loaded(stock, tmp_path, way)[:], data)


def test_state_dict_that_has_lost_its_metadata():
    state = filled(LazyTensorStorage(8), batch(N)).state_dict()
    state["_storage"]["_storage"] = dict(state["_storage"]["_storage"])
    (ours := SharedReplayBuffer(8)).load_state_dict(state)
    assert ids_in(ours[:]) == N.tolist()


def test_lazy_stack_and_json_values(tmp_path):
    values = ["a", 1, {"b": [2]}, None, 0.5]
    rows = lazy_stack([batch(i).set("note", NonTensorData(v)) for i, v in enumerate(values)])
    ours = loaded(filled(TensorStorage(rows)), tmp_path, "folder")
    assert (ids_in(ours[:]), ours[:].get("note").tolist()) == (N.tolist(), values)


def test_tensorclass(tmp_path):
    stock = filled(LazyTensorStorage(8), Labelled(N, "x", batch_size=[5]), kind=ReplayBuffer)
    row = loaded(stock, tmp_path, "folder")[3]
    assert (type(row), row.value, row.label, row.unset) == (Labelled, 3, "x", None)


def test_ragged_buffer_takes_a_lazy_stack_storages_rows():
    (stock := ReplayBuffer(storage=LazyStackStorage(8))).extend(rollouts([1, 2, 3]))
    (rb := SharedReplayBuffer(8, ragged=True)).load_state_dict(stock.state_dict())
    rb.extend(rollouts([4]))
    assert ids_of(rb[:]) == [1, 2, 3, 4]


def test_dense_rows_become_ragged_where_the_buffer_asks(tmp_path):
    rows = TensorDict({"tokens": torch.ones(2, 3), "pixels": torch.ones(2, 64)}, [2])
    filled(LazyTensorStorage(8), rows).dumps(tmp_path)
    options = {"ragged": True, "compress": ["pixels"]}
    (rb := SharedReplayBuffer(8, **options)).loads(tmp_path)
    for loaded in (rb, load(tmp_path, **options)):
        loaded.add({"tokens": torch.ones(5), "pixels": torch.ones(64)})
        assert [len(tokens) for tokens in loaded["tokens"]] == [3, 3, 5]
        assert_same(loaded["pixels"], torch.ones(3, 64))


def ragged():
    return lazy_stack([TensorDict(a=torch.ones(size)) for size in (1, 1, 2)])


def ensemble():
    return ReplayBufferEnsemble(*(filled(TensorStorage(batch(N))) for _ in range(2)))


def with_a_codec_of_its_own():
    storage = CompressedListStorage(8, compression_fn=lambda row: row.reshape(1).view(torch.uint8))
    return filled(storage, N, kind=ReplayBuffer)


def with_objects():
    return filled(LazyTensorStorage(8), batch(N).set("file", NonTensorData(Path("a"))))


@pytest.mark.parametrize(
    ("make", "way", "cause"),
    [
        (lambda: filled(TensorStorage(ragged())), "folder", "ragged"),
        (lambda: filled(ListStorage(8), ragged()), "state", "ragged"),
        (ensemble, "folder", "ensemble"),
        (ensemble, "state", "ensemble"),
        (with_a_codec_of_its_own, "folder", "decompression_fn"),
        (with_objects, "folder", "runs no pickles"),
    ],
)
def test_what_cannot_be_loaded_is_not_called_damaged(tmp_path_factory, make, way, cause):
    with pytest.raises((OSError, ValueError), match=cause) as raised:
        loaded(make(), tmp_path_factory.mktemp("saved"), way)
    assert "damaged" not in str(raised.value)

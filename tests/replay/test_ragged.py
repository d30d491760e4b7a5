"""Tensors whose sizes vary come back as they were written, in each of three forms."""

import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchrl.data import (
    LazyStackStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from torchrl.data.replay_buffers import Sequence, tensordict_collate

import trl_shared
from tests.processes import DEADLINE, wait_for
from tests.replay.episodes import seen_in
from tests.replay.rollouts import RAGGED, ids_of, length_of, rollouts, row
from tests.replay.rows import assert_same
from trl_shared import SharedDataset, SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage
from trl_shared.rows.rows import Rows

FORMS = pytest.mark.parametrize("form", ["stack", "padded", "jagged"])


def values_of(rb, key):
    return [member[key] for member in rb[:].unbind(0)]


def test_every_way_to_a_buffer_takes_them(make):
    rb = make(8, ragged=RAGGED, ragged_as="padded", batch_size=40)
    rb.extend(rollouts(range(1, 6)))
    rb.add(row(11))
    ids = {1, 2, 3, 4, 5, 11}
    assert seen_in(lambda: ids_of(rb.sample()), ids) == ids


@FORMS
def test_ring_that_wraps(form):
    rb = SharedReplayBuffer(5, ragged=RAGGED, ragged_as=form)
    for first in range(0, 24, 3):
        rb.extend(rollouts(range(first, first + 3)))
    assert ids_of(rb[:]) == [20, 21, 22, 23, 19]
    assert ids_of(rb[[4, 0, 4]]) == [19, 20, 19]
    ids = set(range(19, 24))
    assert seen_in(lambda: ids_of(rb.sample(64)), ids) == ids
    sample = rb.sample(64)
    assert torch.equal(rb[sample["index"]]["id"], sample["id"])
    assert torch.equal(rb[1]["tokens"], row(21)["tokens"])
    assert len(rb[:0]) == 0


@FORMS
@pytest.mark.local_only("only this process compiles")
def test_queue_is_read_under_torch_compile(form):
    rb = SharedReplayBuffer(8, ragged=RAGGED, ragged_as=form, consume_after_n_samples=1)
    rb.extend(rollouts(range(1, 5)))
    step = torch.compile(lambda: rb.sample(2), backend="eager")
    assert [ids_of(step()) for _ in range(2)] == [[1, 2], [3, 4]]


def test_jagged_batches_share_no_memory(make):
    """A remote one keeps the memory that it arrived in. The columns' sizes leave each unaligned."""
    dtypes = {"flags": torch.uint8, "halves": torch.float16, "pairs": torch.int64}

    def values(number, key):
        return torch.full((9001 + 2 * number, *[2] * (key == "pairs")), number, dtype=dtypes[key])

    rb = make(64, ragged=True, ragged_as="jagged", batch_size=3)
    rows = [TensorDict({key: values(n, key) for key in dtypes} | {"id": n}) for n in range(32)]
    rb.extend(lazy_stack(rows[:16]))
    rb.extend(lazy_stack(rows[16:]))
    kept = [rb.sample() for _ in range(12)]
    for data in kept[::2]:
        data["halves"].values().fill_(-1)
    for (number, data), key in itertools.product(enumerate(kept), dtypes):
        assert data[key].values().data_ptr() % dtypes[key].itemsize == 0
        for part, n in zip(data[key].unbind(), data["id"].tolist(), strict=True):
            is_changed = key == "halves" and number % 2 == 0
            assert torch.equal(part, values(n, key).fill_(-1) if is_changed else values(n, key))


def as_lists(convert):
    def build(rows):
        return {
            key: [convert(member[key]) for member in rows.unbind(0)]
            for key in row(0).keys(True, True)
        }

    return build


def as_nested(layout):
    def build(rows):
        lists = as_lists(torch.clone)(rows)
        nested = {
            key: torch.nested.nested_tensor(lists[key], layout=layout)
            for key in ("tokens", "log_probs", ("graph", "nodes"))
        }
        return lists | nested

    return build


@pytest.mark.parametrize("ragged", [RAGGED, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: list(rows.unbind(0)),
        lambda rows: [member.to_dict() for member in rows.unbind(0)],
        lambda rows: [member.numpy() for member in rows.unbind(0)],
        as_lists(torch.clone),
        as_lists(torch.Tensor.numpy),
        as_nested(torch.jagged),
        as_nested(torch.strided),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_every_form_of_input(convert, ragged):
    rb = SharedReplayBuffer(9, ragged=ragged)
    rb.extend(convert(rollouts([1, 2, 3, 4])))
    rb.extend(convert(rollouts([11, 5])))
    assert ids_of(rb[:]) == [1, 2, 3, 4, 11, 5]


def test_lists_of_token_ids():
    rb = SharedReplayBuffer(9, ragged=["tokens"], dtypes={"tokens": torch.int32})
    rb.extend({"tokens": [[1, 2, 3], [], [4]], "reward": [0.0, 1, 2]})
    rb.add({"tokens": [5, 6], "reward": 3})
    rb.extend([{"tokens": [], "reward": 4}, {"tokens": np.array([7]), "reward": 5}])
    assert [t.tolist() for t in values_of(rb, "tokens")] == [[1, 2, 3], [], [4], [5, 6], [], [7]]
    assert {t.dtype for t in values_of(rb, "tokens")} == {torch.int32}


def test_lazy_stack_or_nested_tensor_needs_no_keyword():
    rb = SharedReplayBuffer(9)
    rb.extend(rollouts([1, 2, 3]))
    rb.extend(rollouts([5, 5]).contiguous())
    assert ids_of(rb[:]) == [1, 2, 3, 5, 5]

    tokens = [torch.arange(3), torch.arange(5)]
    nested = torch.nested.nested_tensor(tokens, layout=torch.jagged)
    (rb := SharedReplayBuffer(9)).extend(TensorDict({"tokens": nested}, [2]))
    assert_same(values_of(rb, "tokens"), tokens)


def test_agents_whose_observations_differ_in_size():
    def step(number):
        agents = [TensorDict(observation=torch.full((n,), number), reward=n / 2) for n in (2, 5, 3)]
        return TensorDict(agents=lazy_stack(agents), step=number)

    rb = SharedReplayBuffer(9)
    rb.extend(torch.stack([step(0), step(1)]))
    rb.add(step(2))
    sample = rb.sample(16)
    assert sample["agents"].batch_size == (16, 3)
    assert sample["agents", "reward"].tolist() == [[1, 2.5, 1.5]] * 16
    for agent, size in enumerate((2, 5, 3)):
        expected = sample["step"][:, None].expand(16, size)
        assert torch.equal(sample["agents"][:, agent]["observation"], expected)


def test_batch_size_does_not_come_from_a_missing_value():
    rb = SharedReplayBuffer(4, ragged=True, optional=[("agents", "bonus")])
    rb.add(TensorDict(agents=TensorDict({"bonus": torch.ones(2), "id": torch.arange(2)}, [2])))
    rb.add(TensorDict(agents=TensorDict({"id": torch.arange(3)}, [3])))
    assert rb[1]["agents"].batch_size == (3,)
    assert rb[1]["agents", "bonus"].tolist() == [0, 0, 0]


def test_stack_is_that_of_torchrls_storage():
    stock = ReplayBuffer(storage=LazyStackStorage(6))
    for rb in (ours := SharedReplayBuffer(6, ragged=True), stock):
        rb.extend(rollouts(range(4)))
        rb.extend(rollouts(range(4, 8)))
    found, expected = ours[:].exclude("index"), stock[:]
    assert (type(found), found.batch_size) == (LazyStackedTensorDict, expected.batch_size)
    assert_same(found.unbind(0), expected.unbind(0))
    options = {"as_padded_tensor": True, "padding_side": "left"}
    assert_same(found.get("tokens", **options), expected.get("tokens", **options))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(side):
    values = {"tokens": -100, "graph": 7}
    rb = SharedReplayBuffer(
        9, ragged=True, ragged_as="padded", padding_side=side, padding_value=values
    )
    rb.extend(rows := rollouts([3, 11, 6, 1]))
    found = rb[:]
    assert ids_of(found, side == "left") == [3, 11, 6, 1]
    for key, value in (("tokens", -100), ("log_probs", 0), (("graph", "nodes"), 7)):
        expected = pad_sequence([member[key] for member in rows.unbind(0)], True, value, side)
        assert_same(found[key], expected)
    assert found["lengths", "tokens"].tolist() == [10, 0, 9, 7]
    assert found["lengths", "graph", "edges"].tolist() == [[2, 3], [2, 3], [2, 2], [2, 1]]
    assert rb[[3]]["tokens"].shape == (1, 7)
    assert rb["lengths", "tokens"].tolist() == [10, 0, 9, 7]


@pytest.mark.parametrize("form", ["padded", "jagged"])
def test_batch_of_one_graph_varies_in_its_edges(form):
    rb = SharedReplayBuffer(9, ragged=True, ragged_as=form)
    for number in (1, 3):
        rb.add(row(number))
    found = rb[[1]]
    if form == "padded":
        assert found["lengths", "graph", "edges"].tolist() == [[2, 3]]
        assert rb[:0]["lengths", "graph", "nodes"].shape == (0,)
    else:
        assert found["graph", "edges"].offsets().tolist() == [0, 3]


def test_mask_is_not_padded_with_a_tokens_id():
    rb = SharedReplayBuffer(9, ragged=True, ragged_as="padded", padding_value=50256)
    rb.extend({"tokens": [[1, 2], [3]], "mask": [[True, True], [True]]})
    assert rb[:]["tokens"].tolist() == [[1, 2], [3, 50256]]
    assert rb[:]["mask"].tolist() == [[True, True], [True, False]]


def test_jagged_columns_are_packed_and_combine():
    rb = SharedReplayBuffer(9, ragged=True, ragged_as="jagged")
    rb.extend(rollouts([3, 11, 1]))
    found = rb[:]
    assert found["tokens"].offsets().tolist() == [0, 10, 10, 17]
    assert found["tokens"].values().tolist() == [*range(300, 310), *range(100, 107)]
    assert not (found["tokens"] + found["log_probs"]).values().any()
    assert found["graph", "edges"].values().shape == (2, 7)


@pytest.mark.local_only("it makes many buffers")
@settings(max_examples=60)
@given(
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex128]),
    st.integers(1, 3).flatmap(
        lambda rank: st.lists(st.tuples(*[st.integers(0, 3)] * rank), min_size=1, max_size=7)
    ),
    st.booleans(),
)
def test_any_shapes(dtype, shapes, is_left):
    values = [torch.randint(0, 9, shape).to(dtype) for shape in shapes]
    storage = SharedStorage(7, ragged=["x"], name=f"any-{torch.seed()}")
    with ReplayBuffer(storage=storage) as rb:
        rb.add(TensorDict(x=values[0]))
        rb.extend([TensorDict(x=value) for value in values[1:]])
        assert_same(values_of(rb, "x"), values)

        expected = torch.ones(len(shapes), *np.max(shapes, 0), dtype=dtype)
        for place, value in zip(expected, values, strict=True):
            ends = zip(value.shape, place.shape, strict=True)
            place[tuple(slice(end - n, end) if is_left else slice(n) for n, end in ends)] = value
        options = {"padding_side": "left" if is_left else "right", "padding_value": 1}
        with trl_shared.attach(storage.name, ragged_as="padded", **options) as padded:
            assert_same(padded[:]["x"], expected)


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (torch.ones(2, 2).long(), ValueError, "tokens.* 2 dimensions.* have 1"),
        (torch.tensor(3), ValueError, "tokens.* 0 dimensions"),
        (torch.tensor([0.5]), (TypeError, ValueError), "tokens"),
        ("text", TypeError, "tokens"),
    ],
)
def test_bad_value_changes_nothing(tokens, error, message):
    rb = SharedReplayBuffer(9, ragged=RAGGED)
    rb.extend(rollouts([1, 2]))
    with pytest.raises(error, match=message):
        rb.extend([row(3), row(4, tokens=tokens)])
    assert ids_of(rb[:]) == [1, 2]


def test_refusals_name_their_remedy():
    (rb := SharedReplayBuffer(9)).add(row(1))
    with pytest.raises(ValueError, match="ragged="):
        rb.add(row(2))
    with pytest.raises(ValueError, match='"stack", "padded" or "jagged"'):
        SharedReplayBuffer(9, ragged_as="nested")
    with pytest.raises(ValueError, match="padding_side"):
        SharedReplayBuffer(9, padding_side="both")

    rb = SharedReplayBuffer(9, ragged=True, ragged_as="padded", padding_value=0.5)
    with pytest.raises(ValueError, match=r"lengths.*rename"):
        rb.add(row(1, lengths=3))
    rb.add(row(1))
    with pytest.raises(ValueError, match=r"padded with 0\.5.*dict by key"):
        rb.sample(1)

    rb = SharedReplayBuffer(9, ragged=True, ragged_as="jagged")
    rb.extend({"image": [torch.ones(2, 3), torch.ones(3, 2)]})
    with pytest.raises(ValueError, match=r'image.*"padded" or "stack"'):
        rb[:]


def test_queue_keeps_rows_that_no_jagged_tensor_can_hold():
    rb = SharedReplayBuffer(9, ragged=True, ragged_as="jagged", consume_after_n_samples=1)
    rb.extend({"image": [torch.ones(2, 3), torch.ones(4, 3), torch.ones(2, 3), torch.ones(3, 2)]})
    assert rb.sample(2)["image"].values().shape == (6, 3)
    with pytest.raises(ValueError, match='"padded" or "stack"'):
        rb.sample(2)
    assert [rb.sample(1)["image"].values().numel() for _ in range(2)] == [6, 6]


def test_edits_change_sizes():
    rb = SharedReplayBuffer(6, ragged=RAGGED)
    rb.extend(rollouts(range(1, 7)))
    rb[1] = row(19)
    rb[[4, 0]] = rollouts([11, 25])
    rb[2:4] = rollouts([30, 31])
    assert ids_of(rb[:]) == [25, 19, 30, 31, 11, 6]
    rb.set_at_("tokens", [torch.arange(2), torch.arange(40)], torch.tensor([5, 1]))
    assert [len(t) for t in values_of(rb, "tokens")] == [10, 40, 1, 8, 0, 2]
    with pytest.raises(IndexError, match=r"tokens.*index only the rows"):
        rb.set_at_("tokens", torch.tensor(5), (0, 1))


def test_update_takes_some_keys_of_a_lazy_stack():
    (rb := SharedReplayBuffer(3)).extend(rollouts([1, 2, 3]))
    rb.update_(
        rollouts([4, 5, 6]), keys_to_update=["id", "tokens", "log_probs", ("graph", "edges")]
    )
    assert_same(values_of(rb, ("graph", "nodes"))[0], row(1)["graph", "nodes"])
    rb.update_(rollouts([4, 5, 6]), keys_to_update=[("graph", "nodes")])
    assert ids_of(rb[:]) == [4, 5, 6]
    with pytest.raises(KeyError, match="'words', which the data lacks"):
        rb.update_(rollouts([4, 5, 6]), keys_to_update=["id", "words"])


@FORMS
def test_scorer_adds_a_column_to_the_rows_that_it_read(form):
    rb = SharedReplayBuffer(4, ragged=True, ragged_as=form, sampler=SamplerWithoutReplacement())
    rb.extend(rollouts([1, 2, 3, 4]))
    read = rb.sample(4)
    rb.add(row(5))
    scores = [row(number)["log_probs"] / 2 for number in read["id"].tolist()]
    result = rb.update_if_present(
        index=read["index"], generation=read["index_generation"], patch={"reference": scores}
    )
    assert result.updated.tolist() == (read["id"] != 1).tolist()
    assert ids_of(rb[:]) == [5, 2, 3, 4]
    found = (
        rb[:].get("reference", as_list=True) if form == "stack" else rb[:]["reference"].unbind(0)
    )
    for number, value in zip([2, 3, 4], found[1:], strict=True):
        assert torch.equal(value[: length_of(number)], row(number)["log_probs"] / 2)
    assert not found[0].any()


@pytest.mark.parametrize(
    ("score", "message"), [(1.0, "score.*single number"), (torch.ones([1] * 65), "1 to 64")]
)
def test_late_column_that_cannot_be_ragged_is_refused(score, message):
    rb = SharedReplayBuffer(4, ragged=True)
    rb.extend([TensorDict({"steps": torch.arange(n)}, [n]) for n in (2, 3)])
    with pytest.raises(ValueError, match=message):
        rb.add({"steps": torch.arange(4), "score": score})
    assert (len(rb), rb[1]["steps"].tolist()) == (2, [0, 1, 2])


def test_scorers_lazy_stack_is_a_patch():
    rb = SharedReplayBuffer(4)
    rb.extend(rollouts([1, 2, 3]))
    read = rb.sample(8)
    for member in read.unbind(0):
        member["reference"] = member["log_probs"] * 2
    index, generation = read["index"], read["index_generation"]
    rb.update_if_present(index=index, generation=generation, patch=read.select("reference"))
    for member in rb[index].unbind(0):
        assert torch.equal(member["reference"], member["log_probs"] * 2)


@FORMS
def test_priorities(form):
    sampler = SharedPrioritizedSampler(1, 1, 0)
    rb = SharedReplayBuffer(6, ragged=RAGGED, ragged_as=form, sampler=sampler)
    rb.extend(rollouts(range(1, 5)))
    sample = rb.sample(96)
    assert sample["priority_weight"].shape == (96,)
    sample["td_error"] = (sample["id"] == 3).float()
    rb.update_tensordict_priority(sample)
    assert set(ids_of(rb.sample(64))) == {3}


def test_ragged_errors_beside_the_rows_give_priorities_and_no_column():
    sampler = SharedPrioritizedSampler(1, 1, 0)
    rb = SharedReplayBuffer(2, ragged=True, new_keys="error", sampler=sampler)
    rb.add(row(1))
    rb.add(row(2, td_error=torch.ones(1)))
    rb.extend(rollouts([3, 4], td_error=lambda n: torch.full((n,), n - 3.0)))
    assert set(ids_of(sample := rb.sample(32))) == {4}
    assert "td_error" not in sample[0]


@FORMS
def test_slices_and_sequences(form):
    rows = rollouts(range(12), next=lambda n: {"done": torch.tensor([n % 4 == 3])})
    rb = SharedReplayBuffer(12, ragged=True, ragged_as=form, sampler=SliceSampler(slice_len=3))
    rb.extend(rows)
    sample = rb.sample(30)
    ids = torch.tensor(ids_of(sample)).view(10, 3)
    assert (ids.diff() == 1).all()
    assert (ids[:, 0] % 4 < 2).all()
    assert sample["next", "truncated"].view(10, 3).tolist() == [[False, False, True]] * 10

    rb = SharedReplayBuffer(12, ragged=True, ragged_as=form, sample_unit=Sequence(2, "stop"))
    rb.extend(rows)
    assert (torch.tensor(ids_of(rb.sample(9))).view(9, 2).diff() == 1).all()


def test_environments_in_lanes():
    rb = SharedReplayBuffer(12, ragged=RAGGED, ndim=2)
    rb.extend(lazy_stack([rollouts([1, 2, 3]), rollouts([11, 12, 13])]))
    assert ids_of(rb[1]) == [11, 12, 13]
    ids = {1, 2, 3, 11, 12, 13}
    assert seen_in(lambda: ids_of(rb.sample(64)), ids) == ids


def test_queue():
    rb = SharedReplayBuffer(4, ragged=RAGGED, consume_after_n_samples=1, batch_size=3)
    for first in range(0, 12, 3):
        rb.extend(rollouts(range(first, first + 3)))
        assert ids_of(rb.sample()) == list(range(first, first + 3))


def test_queue_keeps_rows_that_cannot_be_padded():
    options = {"ragged_as": "padded", "padding_value": 0.5, "consume_after_n_samples": 1}
    (rb := SharedReplayBuffer(4, **options)).extend(rollouts([1, 2]))
    with pytest.raises(ValueError, match="cannot be padded"):
        rb.sample(2)
    assert len(rb) == 2


@pytest.mark.local_only("a plain buffer is local")
def test_plain_containers():
    rb = ReplayBuffer(storage=SharedStorage(4, ragged=True, ragged_as="padded"))
    rb.add({"tokens": torch.arange(3), "reward": 1.0})
    rb.add({"tokens": torch.arange(1), "reward": 2.0})
    assert rb[:]["tokens"].tolist() == [[0, 1, 2], [0, 0, 0]]
    assert rb[:]["lengths"]["tokens"].tolist() == [3, 1]

    rb = ReplayBuffer(storage=SharedStorage(4, ragged=True))
    rb.extend(values := [torch.arange(3), torch.arange(1)])
    assert_same(rb[:], values)


@FORMS
def test_checkpoints(form, tmp_path):
    rb = SharedReplayBuffer(5, ragged=RAGGED, ragged_as=form)
    rb.extend(rollouts(range(4)))
    rb.extend(rollouts(range(4, 7)))
    rb.dumps(tmp_path / "saved")
    (loaded := SharedReplayBuffer(5, ragged_as=form)).loads(tmp_path / "saved")
    (restored := SharedReplayBuffer(5, ragged_as=form)).load_state_dict(rb.state_dict())
    (used := SharedReplayBuffer(5, ragged=RAGGED, ragged_as=form)).add(row(1))
    used.loads(tmp_path / "saved")
    for other in (loaded, restored, used, trl_shared.load(tmp_path / "saved", ragged_as=form)):
        other.add(row(9))
        assert sorted(ids_of(other[:])) == [3, 4, 5, 6, 9]


@FORMS
@pytest.mark.not_in_rpc_group("its workers are forked")
def test_batches_and_data_loader(form):
    rb = SharedReplayBuffer(9, ragged=RAGGED, ragged_as=form, batch_size=6)
    rb.extend(rollouts(range(1, 8)))
    options = {"multiprocessing_context": "fork", "collate_fn": tensordict_collate}
    loader = DataLoader(rb.as_dataset(), None, num_workers=1, **options)
    for source in (rb.batches(), loader):
        for found in itertools.islice(source, 3):
            assert len(ids_of(found)) == 6


@FORMS
@pytest.mark.local_only("a dataset is local")
def test_dataset(form, tmp_path):
    SharedDataset.create(rollouts(range(9)), path=tmp_path / "data")
    dataset = pickle.loads(pickle.dumps(SharedDataset.open(path=tmp_path / "data", ragged_as=form)))
    assert ids_of(dataset[[7, 0, 3]]) == [7, 0, 3]
    assert torch.equal(dataset[5]["tokens"], row(5)["tokens"])
    assert len(ids_of(dataset.sample(20))) == 20


@pytest.mark.local_only("the files are the server's")
@pytest.mark.parametrize("size", [-1, 776, 2**62])
def test_damaged_shape_is_an_error(tmp_path, size):
    with SharedReplayBuffer(2, ragged=True, path=tmp_path / "buffer") as rb:
        rb.add({"tokens": torch.zeros(777)})
    (file,) = (tmp_path / "buffer").rglob("arena")
    stored, damaged = (np.int64(number).tobytes() for number in (777, size))
    file.write_bytes(file.read_bytes().replace(stored, damaged))
    with pytest.raises(OSError, match="ragged value is damaged"):
        trl_shared.attach(path=tmp_path / "buffer")[0]


@pytest.mark.local_only("the files are the server's")
def test_no_padding_is_stored():
    rb = SharedReplayBuffer(2000, ragged=True)
    rb.extend([{"tokens": torch.zeros(100_000, dtype=torch.int64)}])
    for _ in range(199):
        rb.extend({"tokens": torch.zeros(10, 500, dtype=torch.int64)})
    assert rb.stats()["memory_bytes"] < 1.3 * 8 * (100_000 + 1990 * 500)


def long_rows(numbers):
    return {"id": list(numbers), "tokens": [torch.full((600 + n % 7,), n) for n in numbers]}


@pytest.mark.local_only("only a local draw copies straight from the arena")
@FORMS
def test_values_overwritten_as_they_are_gathered_are_read_again(form, monkeypatch):
    rb = SharedReplayBuffer(4, ragged=True, ragged_as=form)
    rb.extend(long_rows(range(4)))
    build, laps = Rows.build, iter(range(4, 40, 4))

    def write_and_build(*arguments):
        for first in laps:
            rb.extend(long_rows(range(first, first + 4)))
        return build(*arguments)

    monkeypatch.setattr(Rows, "build", write_and_build)
    sample = rb.sample(16)
    tokens = sample.get("tokens", as_list=True) if form == "stack" else sample["tokens"].unbind(0)
    for number, values in zip(sample["id"].tolist(), tokens, strict=True):
        assert values[:600].tolist() == [number] * 600


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_rows_are_whole_beside_writers_that_are_killed(processes):
    rb = SharedReplayBuffer(24, ragged=RAGGED, ragged_as="padded")
    rb.extend(rollouts(range(24)))
    batches = [rollouts(range(n, n + 5)) for n in range(0, 200, 5)]

    def write(edits):
        for rows in itertools.cycle(batches):
            rb.extend(rows, timeout=DEADLINE)
            if edits:
                rb[3:8] = rows

    def has_written(goal):
        ids_of(rb.sample(8))
        return rb.write_count > goal

    steady = processes.start(write, False)
    for _ in range(4):
        victim = processes.start(write, True)
        wait_for(functools.partial(has_written, rb.write_count + 400))
        assert victim.process.is_alive()
        victim.kill()
    assert steady.process.is_alive()

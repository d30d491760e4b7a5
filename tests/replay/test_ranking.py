"""With a `TensorDictMaxValueWriter`, the buffer holds the best rows of all writers."""

import copy
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

import trl_shared
from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.episodes import handles
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, attach
from trl_shared.ring import schema
from trl_shared.ring.local import ranking
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime import deadline


def by_id():
    return TensorDictMaxValueWriter(rank_key="id")


def test_every_way_to_a_buffer_keeps_the_best(make):
    rb = make(4, writer=by_id(), batch_size=200)
    assert (rb.extend(batch([5, 1, 7])) >= 0).all()
    index = rb.extend(batch([3, 0, 9, 8]))
    assert (index >= 0).tolist() == [False, False, True, True]
    assert ids_in(rb[index[2:]]) == [9, 8]
    assert rb.add(batch(2)) is None
    assert ids_in(rb[rb.add(batch(6))]) == 6
    assert set(ids_in(rb.sample())) == {6, 7, 8, 9}


@pytest.mark.local_only("it makes many buffers")
@settings(max_examples=40)
@given(
    st.integers(1, 12),
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), max_size=12),
    st.randoms(),
)
def test_any_history_is_torchrls(size, writes, choice):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(size), writer=by_id())
    writers = handles(rb := SharedReplayBuffer(size, writer=by_id()), 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_LEAST_HEAP", 2)
        for writer, count in writes:
            ids = [choice.randrange(40) for _ in range(count)]
            assert torch.equal(writers[writer].extend(batch(ids)), stock.extend(batch(ids)))
            assert (ids_in(rb[:]), rb.write_count) == (ids_in(stock[:]), stock.write_count)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "median"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reductions_are_torchrls(reduction, dtype):
    data = batch(range(30)).set(("next", "reward"), torch.randint(-9, 9, (30, 4, 1)).to(dtype))
    writers = [TensorDictMaxValueWriter(reduction=reduction) for _ in range(2)]
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(5), writer=writers[0])
    for rb in (ours := SharedReplayBuffer(5, writer=writers[1]), stock):
        rb.extend(data.clone())
    assert_same(ours[:].exclude("index"), stock[:].exclude("index"))


def test_no_late_priority_or_patch_lands_on_a_new_row():
    rb = SharedReplayBuffer(2, writer=by_id(), sampler=SharedPrioritizedSampler(1, 1, 0))
    rb.extend(batch([1, 5]))
    old = rb.sample(64)
    rb.extend(batch([7]).set("td_error", torch.tensor([4.0])))
    rb.update_tensordict_priority(old.set("td_error", torch.full([64], 2.0)))
    new = rb.sample(64)
    assert torch.equal(new["priority_weight"], torch.where(new["id"] == 7, 0.5, 1))
    assert rb.stats()["stale_priority_updates"] == (old["id"] == 1).sum()

    both = torch.cat([old[old["id"] == 1][:1].exclude("td_error"), new[new["id"] == 7][:1]])
    for row, is_live in zip(both.split(1), (False, True), strict=True):
        place = {"index": row["index"], "generation": row["index_generation"]}
        result = rb.update_if_present(**place, patch={"observation": row["observation"]})
        assert result.updated_count == is_live
    assert ids_in(rb[:]) == [7, 5]
    rb.update_tensordict_priority(new.set("td_error", torch.ones(64)))
    assert (rb.sample(64)["priority_weight"] == 1).all()


def test_edits_and_empty_change_what_ranks_lowest():
    writer, editor = handles(rb := SharedReplayBuffer(3, writer=by_id()), 2)
    writer.extend(batch([4, 5, 6, 7]))
    editor[0] = batch(1)
    writer.add(batch(2))
    assert ids_in(rb[:]) == [2, 5, 6]
    editor.empty()
    writer.extend(batch([0, 1]))
    assert ids_in(rb[:]) == [0, 1]


@pytest.mark.filterwarnings("ignore:adding ")
def test_new_row_shows_no_late_value_of_the_old():
    writer, other = handles(rb := SharedReplayBuffer(2, writer=by_id()), 2)
    writer.add(batch(5))
    other.add(batch(1).set("note", 3.0))
    writer.add(batch(7))
    assert (ids_in(rb[:]), rb["note"].tolist()) == ([5, 7], [0, 0])


def test_copies_and_checkpoints_go_on_ranking(tmp_path):
    rb = SharedReplayBuffer(4, writer=by_id())
    for ids in ([9, 1, 2, 3], [8, 7, 6]):
        rb.extend(batch(ids))
    rb.dumps(tmp_path)
    for other in (trl_shared.load(tmp_path), copy.deepcopy(rb)):
        other.extend(batch([0, 10]))
        assert sorted(ids_in(other[:])) == [7, 8, 9, 10]
    assert sorted(ids_in(trl_shared.load(tmp_path, max_size=2)[:])) == [8, 9]


@pytest.mark.local_only("it writes in the middle of a scan")
def test_checkpoint_gives_no_row_the_priority_of_the_one_that_it_replaced(tmp_path, monkeypatch):
    def rows(ids):
        return batch(ids).set("td_error", torch.tensor(ids).float())

    rb = SharedReplayBuffer(3, writer=by_id(), sampler=SharedPrioritizedSampler(1, 1, 0))
    rb.extend(rows([4, 2, 8]))
    read_priorities, later = LocalRing.read_priorities, [[16]]

    def then_replace(*arguments):
        read_priorities(*arguments)
        if later:
            rb.extend(rows(later.pop()))

    monkeypatch.setattr(LocalRing, "read_priorities", then_replace)
    rb.dumps(tmp_path)
    sample = trl_shared.load(tmp_path).sample(500)
    assert 16 in ids_in(sample)
    assert torch.equal(sample["priority_weight"], sample["id"].min() / sample["id"])


@pytest.mark.local_only("it limits the size of a journal")
@pytest.mark.filterwarnings("ignore:adding ")
def test_batch_that_late_columns_make_too_large_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(schema, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(schema, "MAX_LATE_WIDTH", 1 << 13)
    monkeypatch.setattr(deadline, "DEFAULT_TIMEOUT", 1.0)
    writer, other = handles(rb := SharedReplayBuffer(200, writer=by_id()), 2)
    writer.add({"id": 0})
    other.add({"id": 1, "wide": torch.ones(1024)})
    writer.extend({"id": torch.arange(2, 202)})
    assert sorted(rb["id"].tolist()) == list(range(2, 202))


def test_row_whose_rank_was_edited_to_nan_is_loaded_and_ranks_lowest(tmp_path):
    rb = SharedReplayBuffer(2, writer=TensorDictMaxValueWriter(rank_key="score"))
    rb.extend({"score": [1.0, 2.0]})
    rb[1] = {"score": torch.nan}
    rb.dumps(tmp_path)
    (loaded := trl_shared.load(tmp_path)).add({"score": 0.0})
    assert loaded["score"].tolist() == [1, 0]


@pytest.mark.local_only("it attaches by name")
def test_ranking_binds_every_handle():
    rb = SharedReplayBuffer(2, writer=by_id(), name="best")
    attach("best").extend(batch([3, 9, 5, 1]))
    assert ids_in(rb[:]) == [5, 9]
    with pytest.raises(ValueError, match="has a TensorDictMaxValueWriter on the sum of 'id'"):
        attach("best", writer=TensorDictMaxValueWriter())
    SharedReplayBuffer(2, name="newest")
    with pytest.raises(ValueError, match="has a round-robin writer"):
        attach("newest", writer=by_id())


@pytest.mark.local_only("most are refused where the buffer is made")
def test_refusals_change_nothing():
    for options in (
        {"compress": ["id"]},
        {"dedup": ["id"]},
        {"ndim": 2},
        {"consume_after_n_samples": 1},
    ):
        with pytest.raises((ValueError, RuntimeError), match=r"MaxValueWriter|round-robin"):
            SharedReplayBuffer(4, writer=by_id(), **options)
    rb = SharedReplayBuffer(4, writer=TensorDictMaxValueWriter(rank_key="score"))
    with pytest.raises(KeyError, match="no 'score' to rank"):
        rb.add({"id": 1})
    with pytest.raises(TypeError, match="holds no text"):
        rb.add({"score": 1.0, "note": "text"})
    rb.add({"score": 1.0, "episode": 0})
    with pytest.raises(ValueError, match="is NaN"):
        rb.extend({"score": [2.0, torch.nan], "episode": [0, 0]})
    assert rb["score"].tolist() == [1]
    rb.set_sampler(SliceSampler(slice_len=1))
    for call in (lambda: rb.sample(1), rb.query):
        with pytest.raises(TypeError, match="not consecutive steps"):
            call()


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_best_of_all_writers_though_some_are_killed(processes):
    """A row's priority is its id, so that each weight can be checked."""
    rb = SharedReplayBuffer(50, writer=by_id(), sampler=SharedPrioritizedSampler(1, 1, 0))
    rb.extend(batch(range(1, 51)).set("td_error", torch.arange(1.0, 51)))
    choice, written = random.Random(0), shared_integers(6)
    plans = [
        [
            [600 * step + 6 * choice.randrange(1, 200) + writer for _ in range(3)]
            for step in range(1, 1500)
        ]
        for writer in range(6)
    ]

    def write(writer):
        for ids in plans[writer]:
            rb.extend(batch(ids).set("td_error", torch.tensor(ids).float()), timeout=DEADLINE)
            written[writer] += 1

    def has_written(writer, goal):
        sample = rb.sample(16)
        least = sample["priority_weight"] * torch.tensor(ids_in(sample))
        assert (least <= sample["id"] * 1.001).all()
        assert (least > 0.999).all()
        return written[writer] >= goal

    steady = processes.start(write, 0)
    for writer in range(1, 6):
        victim = processes.start(write, writer)
        wait_for(lambda writer=writer: has_written(writer, 100 * writer))
        victim.kill()
    steady.result()

    def best(extra):
        batches = (
            plan[: count + more] for plan, count, more in zip(plans, written, extra, strict=True)
        )
        return sorted(itertools.chain(*itertools.chain(*batches)))[-50:]

    assert sorted(ids_in(rb[:])) in map(best, itertools.product((0, 1), repeat=6))

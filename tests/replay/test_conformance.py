"""Every public method of the buffer, on every way to reach one."""

import ast
import copy
import itertools
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    ImmutableDatasetWriter,
    LazyTensorStorage,
    RandomSampler,
    RoundRobinWriter,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs.transforms import RenameTransform

from tests.processes import is_asleep_on_a_futex, wait_for
from tests.replay.rows import assert_same, batch, counts_of, ids_in
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    SharedWriter,
)

INDICES = [
    *(0, -1, np.int64(2), torch.tensor(3), True, None, ..., (..., None), (2,), ()),
    *(slice(None), slice(1, 4), slice(None, None, 2), slice(4, 99), slice(3, 3), range(1, 3)),
    *([3, 0, 3], [], np.array([-1, 1]), torch.tensor([[0, 1], [4, 2]]), np.uint8([1, 2])),
    *(torch.tensor([0, 2], dtype=torch.int32), torch.arange(5)[::2], torch.arange(5) % 2 == 0),
    *(np.array([True, False, False, False, True]), [False, True, True, False, False]),
]


def shards_of(rb):
    """Each has the size that the test asked for, and the first gets the writes."""
    return len(rb.storage._rows.store.rings)


def patch_of(data, value):
    return {
        "index": data["index"],
        "generation": data["index_generation"],
        "patch": {"id": torch.full(data.shape, value)},
    }


@pytest.mark.local_only("it is about the tests")
def test_every_public_name_is_covered_here():
    nodes = ast.walk(ast.parse(Path(__file__).read_text()))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    used = {node.attr for node in attributes if ast.unparse(node.value) in ("rb", "other")}
    public = {name for name in dir(SharedReplayBuffer(1)) if not name.startswith("_")}
    assert public - used == {"as_remote"}  # which needs Ray, and is in test_ray.py


def test_new_buffer(make):
    rb = make(8, batch_size=4)
    assert isinstance(rb, TensorDictReplayBuffer)
    assert (type(rb.storage), type(rb.writer)) == (SharedStorage, SharedWriter)
    assert type(rb.sampler) is RandomSampler
    assert (len(rb), rb.write_count, rb.batch_size, rb.dim_extend) == (0, 0, 4, 0)
    assert (rb.initialized, rb.is_alive, rb.can_sample()) == (True, True, False)
    assert (rb.service_backend, rb.priority_key, len(rb.transform)) == ("direct", "td_error", 0)
    assert (rb.transport in ("shm", "network"), rb.flush()) == (True, None)
    assert rb.client() is rb.start() is rb
    assert f"SharedStorage(len=0, max_size={8 * shards_of(rb)}" in repr(rb)
    with pytest.raises(RuntimeError, match="empty storage"):
        rb.sample()
    with pytest.raises(RuntimeError, match="non-initialized"):
        rb[0]


def test_first_in_first_out(make):
    rb = make(5)
    assert rb.extend(batch([1, 2, 3])).tolist() == [0, 1, 2]
    assert rb.add(batch(4)) == 3
    assert rb.extend(batch([5, 6, 7])).tolist() == [4, 0, 1]
    assert (ids_in(rb[:]), len(rb), rb.write_count) == ([6, 7, 3, 4, 5], 5, 7)
    assert rb.writer.generations_of(torch.arange(-1, 6)).tolist() == [-1, 1, 1, 0, 0, 0, -1]
    assert [ids_in(row) for row in rb.storage] == [6, 7, 3, 4, 5]


def test_batch_longer_than_the_ring_leaves_its_last_rows(make):
    rb = make(4)
    assert rb.extend(batch(range(11))).tolist() == [row % 4 for row in range(11)]
    assert (ids_in(rb[:]), rb.write_count) == ([8, 9, 10, 7], 11)


@pytest.mark.parametrize("nothing", [batch([]), [], TensorDict(batch_size=[0]), {"id": []}])
def test_empty_batch_fixes_no_schema(make, nothing):
    rb = make(4)
    assert rb.extend(nothing).shape == (0,)
    rb.extend(batch([1]))
    assert rb.extend(batch([])).shape == (0,)
    assert (ids_in(rb[:]), rb.write_count) == ([1], 1)


def test_written_tensordict_is_labelled_and_can_be_written_again(make):
    rb, data = make(8, batch_size=2), batch([1, 2])
    for slots in ([0, 1], [2, 3], [4, 5]):
        rb.extend(data)
        assert data["index"].tolist() == slots
    rb.extend(rb.sample().lock_())
    assert rb["index"].tolist() == list(range(8))
    assert set(rb[:].keys()) == {"id", "observation", "next", "index"}


def test_sample_carries_index_and_generation(make):
    rb = make(5, batch_size=200)
    rb.extend(batch(range(7)))
    data, info = rb.sample(return_info=True)
    assert set(ids_in(data)) == {2, 3, 4, 5, 6}
    assert torch.equal(data["index_generation"] * 5 + data["index"], data["id"])
    assert_same(info, {key: data[key] for key in ("index", "index_generation")})
    with pytest.warns(UserWarning, match="conflicting batch_sizes"):
        assert rb.sample(3).shape == (3,)


@pytest.mark.parametrize("size", [None, -1, 2.5, "4", True])
def test_bad_batch_size(make, size):
    rb = make(5)
    rb.extend(batch([1]))
    with pytest.raises((RuntimeError, TypeError, ValueError), match="batch_size"):
        rb.sample(size)
    assert ids_in(rb.sample(0)) == []


def test_iteration(make):
    rb = make(8, batch_size=3)
    rb.extend(batch(range(4)))
    batches = [*itertools.islice(rb, 2), rb.next(), *rb.as_dataset(num_batches=2)]
    batches += rb.batches(num_batches=2)
    assert [len(ids_in(data)) for data in batches] == [3] * 7


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_indexing_is_that_of_a_tensordict(make, index):
    rb = make(8)
    rb.extend(batch(range(5)))
    plain = index.astype(np.int64) if getattr(index, "dtype", None) == np.uint8 else index
    expected = batch(range(5)).set("index", torch.arange(5))
    assert_same(rb[index], expected[plain])
    for key in ("id", ("next", "observation"), "index"):
        assert torch.equal(rb.get_at(key, index), expected[plain][key])

    value = expected[plain].apply(lambda column: torch.ones_like(column))
    rb[index] = value
    expected[plain] = value
    assert_same(rb[:], expected.set("index", torch.arange(5)))


@pytest.mark.parametrize("index", [5, -6, [0, 7], 2**70, 1.5, [0.0], torch.ones(4).bool(), (0, 0)])
def test_index_that_names_no_row(make, index):
    rb = make(8)
    rb.extend(batch(range(5)))
    with pytest.raises(IndexError):
        rb[index]
    with pytest.raises(IndexError):
        rb[index] = batch(9)
    assert ids_in(rb[:]) == [0, 1, 2, 3, 4]


def test_reads_are_copies(make):
    rb = make(4, batch_size=4)
    rb.extend(batch(range(4)))
    kept = rb[:]
    for data in (rb[:], rb[1], rb.sample(), rb["next"], rb.read_all_in_order()):
        data.zero_()
    assert ids_in(rb[:]) == [0, 1, 2, 3]
    rb.extend(batch(range(4, 8)))
    assert ids_in(kept) == [0, 1, 2, 3]


def test_edits_keep_generations_and_counts(make):
    rb = make(4)
    rb.extend(batch(range(6)))
    assert rb.set_("id", torch.arange(4)) is rb
    assert rb.set_at_("id", 7, 1) is rb
    assert rb.set_at_("observation", torch.tensor([8.0, 9.0]), ([0, 3], 2)) is rb
    rb["next", "done"] = torch.ones(4, 1, dtype=torch.bool)
    rb[[2, 2]] = {"id": [5, 6]}
    other = batch(range(10, 14))
    assert (
        rb.update_(other.clone().set("x", other["id"]), keys_to_update=[("next", "observation")])
        is rb
    )
    assert rb["id"].tolist() == [0, 7, 6, 3]
    assert rb["observation"][:, 2].tolist() == [8, 7, 4, 9]
    assert rb["next", "done"].all()
    assert torch.equal(rb["next"]["observation"], other["next", "observation"])

    rb.write_all(other)
    rb[:2] = [batch(20), batch(21)]
    assert ids_in(rb.read_all_in_order(3)) == [20, 21, 12]
    assert rb.writer.generations_of(torch.arange(4)).tolist() == [1, 1, 0, 0]
    assert (len(rb), rb.write_count) == (4, 6)


def test_update_if_present_sees_other_processes_writes(make, processes):
    rb = make(4, sampler=SamplerWithoutReplacement(shuffle=False), batch_size=4)
    rb.extend(batch(range(4)))
    data = rb.sample()
    processes.call(rb.extend, batch([4]))
    result = rb.update_if_present(**patch_of(data, 9))
    assert result.updated.tolist() == [False, True, True, True]
    assert (result.updated_count, result.stale_count) == (3, 1)
    assert processes.call(lambda: rb["id"].tolist()) == [4, 9, 9, 9]

    future = rb.submit_update_if_present(**patch_of(data, 8))
    assert rb.sample()["id"].tolist() == [4, 8, 8, 8]
    rb.synchronize()
    assert future.result(0).updated_count == 3

    rb.empty()
    rb.extend(batch(range(4)))
    assert rb.update_if_present(**patch_of(data, 7)).updated_count == 0


def test_empty(make, processes):
    rb = make(4, batch_size=2)
    rb.extend(batch(range(3)))
    processes.call(rb.empty, False)
    assert (len(rb), rb.write_count, rb[:].shape) == (0, 3, (0,))
    with pytest.raises(RuntimeError, match="empty storage"):
        rb.sample()
    assert rb.extend(batch([7])).tolist() == [0]
    assert ids_in(rb.sample()) == [7, 7]
    rb.empty()
    assert rb.write_count == 0


def test_stats_count_all_processes(make, processes):
    rb = make(8, batch_size=2)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(8 * shards_of(rb)))
    processes.call(rb.extend, batch(range(6)))
    processes.call(rb.sample)
    rb.sample()
    stock.extend(batch(range(6)))
    stock.sample(2)
    stock.sample(2)
    assert counts_of(rb) == stock.stats()


def test_waiting_sample_is_woken_by_another_process(make, processes):
    rb = make(8, batch_size=2)
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.02)
    assert not rb.wait_until_sampleable(timeout=0)
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        rb.sample(wait=True, cancel_event=cancel)

    learner = processes.start(lambda: rb.sample(wait=True, timeout=60))
    wait_for(lambda: is_asleep_on_a_futex(learner.pid))
    rb.extend(batch([5, 5]))
    assert ids_in(learner.result()) == [5, 5]
    assert rb.wait_until_sampleable()


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_bad_timeout(make, timeout):
    rb = make(8, batch_size=2)
    with pytest.raises((TypeError, ValueError), match="timeout"):
        rb.sample(wait=True, timeout=timeout)
    with pytest.raises((TypeError, ValueError), match="timeout"):
        rb.extend(batch([1]), timeout=timeout)
    assert not rb.storage.initialized


def test_shutdown_ends_the_run_for_all(make, processes):
    rb = make(8, sampler=SamplerWithoutReplacement(drop_last=True), batch_size=4)
    rb.extend(batch([1, 2]))
    waiters = [processes.start(lambda: rb.sample(wait=True)) for _ in range(2)]
    wait_for(lambda: all(is_asleep_on_a_futex(waiter.pid) for waiter in waiters))
    processes.call(rb.shutdown)
    writes = (lambda: rb.add(batch(3)), lambda: rb.set_at_("id", 0, 0), rb.empty, rb.start)
    for call in (*(waiter.result for waiter in waiters), *writes):
        with pytest.raises(RuntimeError, match="shut down"):
            call()
    rb.shutdown()
    rb.set_sampler(RandomSampler())
    assert not rb.is_alive
    assert set(ids_in(rb.sample(wait=True))) <= set(ids_in(rb[:])) == {1, 2}


def test_close_detaches_only_this_handle(make):
    with make(8, batch_size=2, prefetch=1) as rb:
        other = pickle.loads(pickle.dumps(rb))
        rb.extend(batch([1]))
        rb.sample()
    rb.close()
    for call in (rb.sample, rb.stats, lambda: len(rb), lambda: rb[0], lambda: rb.add(batch(1))):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert "closed" in repr(rb)
    assert (rb.is_alive, other.is_alive) == (False, True)


def test_transforms(make):
    rb = make(8, batch_size=2, transform=RenameTransform(["id"], ["number"]))
    rb.append_transform(lambda data: data.set("id", data["id"] + 10), invert=True)
    rb.insert_transform(0, RenameTransform(["observation"], ["state"]))
    rb.transform[0].in_keys_inv = rb.transform[1].in_keys_inv = []
    rb.extend(batch([1]))
    rb.add(batch(2).to_dict())
    rb.extend([batch(3).to_dict()])
    rb[0] = batch(4)
    assert rb["number"].tolist() == [14, 12, 13]
    assert rb.storage["id"].tolist() == [14, 12, 13]
    assert {"number", "state", "index", "index_generation"} <= set(rb.sample().keys())


def test_prefetch(make, processes):
    rb = make(8, batch_size=2, prefetch=3)
    rb.extend(batch([1]))
    assert ids_in(rb.sample()) == [1, 1]
    assert rb.stats()["prefetch_queue_size"] == 3
    rb.synchronize()
    processes.call(rb.empty)
    rb.extend(batch([2]))
    assert ids_in(rb.sample()) == [2, 2]
    assert processes.call(lambda: [ids_in(rb.sample()) for _ in range(5)]) == [[2, 2]] * 5
    if rb.transport == "shm":  # a server counts prefetched batches as it draws them
        assert rb.stats()["samples_returned"] == 14


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_in_and_pinned_out(make):
    rb = make(8, batch_size=2, pin_memory=True)
    rb.extend(batch([1, 2]).cuda())
    rb[1] = batch(3).cuda()
    assert ids_in(rb[torch.arange(2).cuda()]) == [1, 3]
    assert rb.sample()["observation"].is_pinned()


@pytest.mark.parametrize("sampler", [RandomSampler, SamplerWithoutReplacement])
@pytest.mark.parametrize("ndim", [1, 2])
def test_generator_gives_torchrls_own_draws(make, sampler, ndim):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(40, ndim=ndim), sampler=sampler())
    ours, draws = make(40, ndim=ndim, sampler=sampler()), []
    if ours.transport == "network" and sampler is RandomSampler:  # a server draws from a seed
        stock = make(40, ndim=ndim)
    for rb in (ours, stock):
        rb.set_rng(torch.Generator().manual_seed(3))
        rb.extend(batch(torch.arange(30).reshape([3] * (ndim - 1) + [-1])))
        draws.append([rb.sample(7).exclude("index_generation") for _ in range(6)])
    assert_same(*draws)


def test_two_dimensions(make):
    rb, ids = make(11, ndim=2, batch_size=50), torch.arange(15).reshape(3, 5)
    data = batch(ids[:, :3])
    assert rb.extend(data).tolist() == [[t, env] for t in range(3) for env in range(3)]
    assert data["index"][2, 1].tolist() == [1, 2]
    assert (len(rb), rb.storage.max_size, rb.storage.shape) == (9, 12 * shards_of(rb), (3, 3))
    assert rb.add(batch(ids[:, 3])).tolist() == [[3, 0], [3, 1], [3, 2]]
    rb.extend(batch(ids[:, 4:]).to_dict())
    expected = batch(ids[:, [4, 1, 2, 3]])
    assert_same(rb[:].exclude("index"), expected)
    assert_same(rb.storage.flatten()[:]["id"], expected["id"].T.flatten())

    mask = expected["id"] % 3 == 0
    for index in (
        1,
        (1, 2),
        (slice(None), 3),
        (0, slice(1, 3)),
        (..., [2, 2]),
        ([0, 2], [3, 1]),
        mask,
    ):
        assert_same(rb[index].exclude("index"), expected[index])
        rb[index] = expected[index] = batch(expected[index]["id"] + 20)
        assert_same(rb[:].exclude("index"), expected)

    data = rb.sample()
    time, env = data["index"].unbind(1)
    assert ids_in(data) == expected["id"][env, time].tolist()
    assert torch.equal(data["index_generation"], (time == 0).long())
    assert torch.equal(rb.writer.generations_of(data["index"]), data["index_generation"])
    assert rb.update_if_present(**patch_of(data[:1], -1)).updated.all()
    assert (rb["id"] == -1).nonzero().tolist() == [[env[0], time[0]]]
    with pytest.raises(ValueError, match="'id' has shape"):
        rb.extend(batch(ids[:2]))


def test_rows_with_batch_dimensions_of_their_own(make):
    rb, episodes = make(4, batch_size=3), batch(torch.arange(10).reshape(2, 5))
    episodes.names = [None, "time"]
    rb.extend(episodes)
    data = rb.sample()
    assert (data.shape, data.names) == ((3, 5), [None, "time"])
    assert torch.equal(data["index"], data["id"] // 5)
    rb[1, 2:4] = batch([20, 21])
    rb[..., 0] = batch([30, 31])
    assert ids_in(rb[1]) == [31, 6, 20, 21, 9]


def test_deepcopy_is_independent(make):
    rb = make(4, batch_size=8, generator=torch.Generator().manual_seed(0))
    rb.extend(batch(range(6)))
    clone = copy.deepcopy(rb)
    assert type(clone) is type(rb)
    assert counts_of(clone) == counts_of(rb)
    if rb.transport == "shm":
        assert_same(clone.sample(), rb.sample())
    clone.add(batch(9))
    assert (ids_in(rb[:]), ids_in(clone[:])) == ([4, 5, 2, 3], [4, 5, 9, 3])
    assert clone.storage.name is None


def test_share_adds_no_lock(make):
    rb = make(4)
    assert rb.share() is rb
    assert rb.shared
    assert not [v for v in vars(rb).values() if type(v).__module__.startswith("multiprocessing")]


def test_swapping_parts(make):
    rb, storage = make(4), SharedStorage(6)
    rb.set_storage(storage)
    rb.set_writer(RoundRobinWriter())
    rb.extend(batch(range(5)))
    assert (type(rb.writer), len(storage)) == (SharedWriter, 5)
    with pytest.raises(TypeError, match="cannot move to a LazyTensorStorage"):
        rb.set_storage(LazyTensorStorage(4))
    rb.set_writer(ImmutableDatasetWriter())
    for write in (lambda: rb.extend(batch([1])), lambda: rb.add(batch(1)), rb.empty):
        with pytest.raises(RuntimeError, match="doesn't allow writing"):
            write()
    assert (len(ids_in(rb.sample(3))), rb.write_count) == (3, 5)


def test_priorities_mean_nothing_to_a_uniform_sampler(make):
    rb = make(4, batch_size=2)
    rb.extend(batch([1]).set("td_error", torch.ones(1)))
    rb.update_tensordict_priority(rb.sample())
    rb.mark_update(0)
    with pytest.warns(UserWarning, match="not prioritized"):
        rb.update_priority(0, 2.0)


def test_priorities(make):
    rb = make(4, batch_size=8, sampler=SharedPrioritizedSampler(alpha=1, eps=0))
    rb.extend(batch([1, 2, 3]).set("td_error", torch.tensor([0.0, 2.0, 0.0])))
    data = rb.sample()
    assert ids_in(data) == [2] * 8
    rb.update_tensordict_priority(data.set("td_error", torch.zeros(8)))
    rb.update_priority(2, 1.0)
    assert ids_in(rb.sample()) == [3] * 8


def test_slices(make):
    rb = make(8, batch_size=40, sampler=SharedSliceSampler(slice_len=2, traj_key="episode"))
    for ids in ([2, 4], [6]), ([8, 10],):
        for part in ids:
            rb.extend(batch(part).set("episode", torch.zeros(len(part))))
        rb.end_streams()
    pairs = {tuple(pair) for _ in range(5) for pair in rb.sample()["id"].view(-1, 2).tolist()}
    assert pairs == {(2, 4), (4, 6), (8, 10)}


def test_queue(make):
    rb = make(4, batch_size=2, consume_after_n_samples=1)
    rb.extend(batch([1, 2, 3]))
    with pytest.raises(TimeoutError):
        rb.extend(batch([4, 5]), timeout=0)
    assert (ids_in(rb.sample()), len(rb), rb.can_sample()) == ([1, 2], 1, False)
    rb.extend(batch([4, 5]))
    rb.shutdown()
    assert [ids_in(data) for data in rb] == [[3, 4], [5]]


def test_export(make):
    class Exporter:
        def to_external(self, dataset):
            return [ids_in(dataset[row]) for row in range(len(dataset))]

    rb = make(4)
    rb.extend(batch([1, 2]))
    assert rb.export(Exporter()) == [1, 2]
    assert rb.export(Exporter(), trajectory_key="id", step_key="id") == [1, 2]
    assert [ids_in(found.data) for found in rb.query(trajectory_key="id")] == [[1], [2]]


@pytest.mark.parametrize("in_memory", [False, True])
def test_checkpoint_replaces_the_rows(make, tmp_path, in_memory):
    rb, other = make(8, batch_size=2), make(8)
    rb.extend(batch(range(11)))
    other.extend(batch([99]))
    if in_memory:
        other.load_state_dict(rb.state_dict())
    else:
        rb.dumps(tmp_path)
        other.loads(tmp_path)
    assert (ids_in(other[:]), other.write_count, len(other.sample())) == (ids_in(rb[:]), 11, 2)


def test_checkpoint_aliases_and_hooks(make, tmp_path):
    rb = make(8)
    rb.extend(batch([1]))
    rb.save(tmp_path), rb.dump(tmp_path), rb.empty(), rb.load(tmp_path)
    assert ids_in(rb[:]) == [1]
    for register in (rb.register_save_hook, rb.register_load_hook):
        with pytest.raises(NotImplementedError, match="hook"):
            register(print)


def test_text_rows(make):
    rb = make(4, batch_size=16)
    for start in (0, 3):
        rb.extend([{"id": n, "text": "é" * 10**n} for n in range(start, start + 3)])
    rb[2] = {"id": 0, "text": "é"}
    for rows in (rb[:], rb.sample()):
        assert list(rows["text"]) == ["é" * 10**n for n in rows["id"].tolist()]

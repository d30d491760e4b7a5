"""What TorchRL's own scripts pass to a lazy storage, and do with it."""

import os
import pickle
import shutil
import warnings

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import (
    LazyMemmapStorage,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
    prefill_replay_buffer,
    tensordict_collate,
)
from torchrl.envs import CatFrames
from torchrl.objectives.llm import MCAdvantage

from tests.processes import DEADLINE
from tests.replay.rows import batch, ids_in
from tests.warned import warns_once
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    attach,
    load,
    rpc,
)

NO_SUCH_GPU = "cuda:99"
DEVICES = ["meta", *["cuda"] * torch.cuda.is_available()]


def devices_of(data):
    return {value.device.type for value in data.exclude("index", "index_generation").values(True)}


@pytest.mark.parametrize("device", DEVICES)
def test_reads_arrive_on_the_device_before_transforms(device):
    rb, seen = TensorDictReplayBuffer(storage=SharedStorage(8, device=device), batch_size=2), []
    rb.extend(batch([1, 2, 3]))
    reads = rb.sample(), rb[:], rb[0], rb.storage[1:], next(rb.batches(prefetch=0))
    assert [devices_of(data) for data in reads] == [{device}] * len(reads)
    assert rb["id"].device.type == device
    rb.append_transform(lambda data: seen.append(data["id"].device.type) or data)
    rb.sample()
    next(rb.batches(prefetch=0))
    assert seen == [device] * 2


def test_device_belongs_to_one_handle(tmp_path):
    rb = SharedReplayBuffer(8, name="run", device="meta")
    rb.extend(batch([1, 2]))
    rb.dumps(tmp_path)
    assert ids_in(attach("run")[:]) == ids_in(load(tmp_path)[:]) == [1, 2]
    with rpc.serve(rb, 0) as server:
        remote = rpc.connect(server.address, transport="network", device="meta")
        for handle in (remote, attach("run", device="meta"), load(tmp_path, device="meta")):
            assert devices_of(handle.sample(2)) == {"meta"}


def test_only_reads_touch_the_device():
    rb = TensorDictReplayBuffer(storage=SharedStorage(8, device=NO_SUCH_GPU), batch_size=2)
    pickle.loads(pickle.dumps(rb)).extend(batch([5, 5]))
    assert len(rb) == 2
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": DEADLINE}
    (data,) = DataLoader(
        rb.as_dataset(num_batches=1), None, collate_fn=tensordict_collate, **options
    )
    assert ids_in(data) == [5, 5]
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        rb.sample()


def test_default_device_changes_nothing():
    stack = CatFrames(2, -1, in_keys=["observation"])
    rb, data = SharedReplayBuffer(8, transform=stack), batch([2, 4])
    with torch.device("meta"):
        rb.extend(data)
        assert (devices_of(rb.sample(4)), 1 in rb.storage) == ({"cpu"}, True)


@pytest.mark.parametrize(
    "keywords",
    [
        {"device": "auto", "ndim": 1, "compilable": False, "consolidated": True},
        {"device": None, "scratch_dir": None, "existsok": True, "cleanup_memmap": False},
    ],
)
def test_keywords_of_a_configuration_file(keywords):
    for rb in (
        SharedReplayBuffer(4, **keywords),
        ReplayBuffer(storage=SharedStorage(4, **keywords)),
    ):
        rb.extend(batch([1]))
        assert ids_in(rb[:]) == [1]


@pytest.mark.parametrize("first_writer", ["parent", "fork", "pickle"])
def test_scratch_dir_is_made_again_if_it_was_removed(tmp_path, processes, first_writer):
    rb = TensorDictReplayBuffer(storage=SharedStorage(4, scratch_dir=tmp_path / "scratch"))
    shutil.rmtree(tmp_path / "scratch")
    if first_writer == "fork":
        processes.call(rb.add, batch(1))
    else:
        (rb if first_writer == "parent" else pickle.loads(pickle.dumps(rb))).add(batch(1))
    assert (ids_in(rb[:]), rb.storage.scratch_dir) == ([1], str(tmp_path / "scratch"))
    assert os.listdir(rb.storage.scratch_dir)


def test_second_process_on_a_scratch_dir_is_told_about_path(tmp_path, processes):
    def build():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            return SharedStorage(4, scratch_dir=tmp_path), [str(w.message) for w in warned]

    (_first, of_first), (_second, of_second) = build(), build()
    assert of_first == of_second == []
    assert "pass path=" in processes.call(lambda: build()[1])[0]


def test_transform_with_write_state_sees_every_writers_rows(processes):
    def write_half_of_each_group():
        for group in [0, 1, 2, 3] * 2:
            after = {"reward": torch.rand(1, 1), "done": torch.ones(1, 1, dtype=torch.bool)}
            rb.extend(TensorDict(group=[group], next=after, batch_size=[1]))

    rb = ReplayBuffer(storage=SharedStorage(64), transform=MCAdvantage(4, prompt_key="group"))
    for _ in range(2):
        processes.call(write_half_of_each_group)
    assert rb[:]["group"].bincount().tolist() == [4] * 4


def write_episodes(rb, env=0):
    for episode in range(3):
        step = torch.arange(6 if episode == 1 else 3)[:, None]
        flags = {"is_init": step == 0, ("next", "done"): step == step.max()}
        ids = {"env": torch.full([len(step)], env), "episode": torch.full([len(step)], episode)}
        rb.extend(TensorDict(flags | ids, [len(step)]))


def test_slices_cross_resets_but_not_writers():
    sampler = SharedSliceSampler(5, traj_key="env", cross_resets=True)
    write_episodes(rb := SharedReplayBuffer(64, sampler=sampler))
    write_episodes(pickle.loads(pickle.dumps(rb)))
    starts = rb.sample(5000)["index"].reshape(-1, 5)[:, 0]
    assert set(starts.tolist()) == {*range(8), *range(12, 20)}


def test_stock_slice_sampler_warns_once_when_a_flag_splits_an_id():
    write_episodes(rb := SharedReplayBuffer(64, sampler=SliceSampler(slice_len=5, traj_key="env")))
    with warns_once("cross_resets=True"):
        for _ in range(2):
            assert rb.sample(500)["episode"].unique().tolist() == [1]
            write_episodes(rb, 1)


@pytest.mark.filterwarnings("error")
def test_stock_slice_sampler_is_quiet_when_ids_and_flags_agree():
    sampler = SliceSampler(slice_len=3, traj_key="episode")
    write_episodes(rb := SharedReplayBuffer(64, sampler=sampler))
    assert rb.sample(600)["episode"].unique().tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:adding column")
def test_prefill_and_then_rows_with_more_keys():
    (offline := TensorDictReplayBuffer(storage=LazyMemmapStorage(8))).extend(batch([1] * 8))
    rb = TensorDictReplayBuffer(storage=SharedStorage(8))
    prefill_replay_buffer(rb, offline, 4, 2)
    rb.extend(batch([2]).set("loc", torch.ones(1)))
    assert (ids_in(rb[:]), rb["loc"].tolist()) == ([1, 1, 1, 1, 2], [0, 0, 0, 0, 1])


@pytest.mark.parametrize("sampler", [lambda: None, SharedPrioritizedSampler])
@pytest.mark.parametrize("ids", [[1, 2], [[1], [2]]], ids=["flat", "lanes"])
def test_batch_of_no_rows_has_the_usual_keys(sampler, ids):
    rb = SharedReplayBuffer(8, ndim=batch(ids).ndim, sampler=sampler())
    rb.extend(batch(ids))
    assert len(ids_in(torch.cat([rb.sample(0), rb.sample(3)]))) == 3

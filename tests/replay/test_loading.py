"""DataLoader workers over a growing buffer, and batches on a device."""

import copy
import io
import itertools
import os
import pickle
import threading
import time

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.utils.data import DataLoader
from torchrl.data import RandomSampler, ReplayBuffer, SamplerWithoutReplacement, tensordict_collate

from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.episodes import slices_in, steps
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    attach,
)
from trl_shared._native import core
from trl_shared.replay.loading import to_device
from trl_shared.replay.loading.to_device import Upload

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "cpu, in blocks", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if "blocks" in request.param:
        monkeypatch.setattr(to_device, "BLOCK_DEVICES", {"cpu"})
    return request.param.partition(",")[0]


def loader_of(rb, num_batches=None, method="fork", **options):
    defaults = {"num_workers": 2, "collate_fn": tensordict_collate, "timeout": DEADLINE}
    dataset = rb.as_dataset(num_batches=num_batches)
    return DataLoader(dataset, None, multiprocessing_context=method, **defaults | options)


def filled(**options):
    rb = SharedReplayBuffer(1000, **{"batch_size": 16} | options)
    rb.extend(batch(range(1000)))
    return rb


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.usefixtures("warm_spawn")
def test_persistent_workers_wait_for_rows_and_see_every_overwrite(method):
    rb = SharedReplayBuffer(100, batch_size=160)
    loader = loader_of(rb, 20, method, persistent_workers=True)
    epoch = iter(loader)
    wait_for(lambda: rb.storage._rows.store.count(core.SAMPLE_WAITS) == 2)
    for first in (0, 100, 200):
        rb.extend(batch(range(first, first + 100)))
        drawn = [tuple(ids_in(sample)) for sample in (loader if first else epoch)]
        assert len(set(drawn)) == 20
        assert set(itertools.chain(*drawn)) == set(range(first, first + 100))


def test_batch_arrives_as_a_plain_tensordict_that_holds_no_descriptor():
    rb = SharedReplayBuffer(8, batch_size=4)
    odd = {"half": torch.rand(1, 3).bfloat16(), "none": torch.ones(1, 0), "z": torch.tensor([1j])}
    rb.extend(TensorDict({f"key{n}": torch.tensor([n]) for n in range(300)} | {"odd": odd}, [1]))
    batches = iter(loader_of(rb, prefetch_factor=3))
    kept = [next(batches) for _ in range(4)]
    descriptors = len(os.listdir("/proc/self/fd"))
    kept += itertools.islice(batches, 40)
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # earlier tests' may close
    for worker in batches._workers:
        links = [os.readlink(entry) for entry in os.scandir(f"/proc/{worker.pid}/fd")]
        assert 1 <= sum("trl_shared batch" in link for link in links) <= 7
    for sample in kept:
        assert_same(sample, rb.sample())


def add_to_it(sample):
    assert type(pickle.loads(pickle.dumps(sample))) is TensorDict
    sample["next", "observation"] *= 2
    sample["text"], sample["turned"] = "kept", sample["observation"].flip(1).T.contiguous().T
    return sample


def test_what_a_collate_function_does_to_the_batch_arrives():
    (sample,) = loader_of(filled(), 1, collate_fn=add_to_it)
    expected = batch(sample["id"])
    assert torch.equal(sample["next", "observation"], -2 * expected["observation"])
    assert torch.equal(sample["turned"], expected["observation"].flip(1))
    assert sample["text"] == "kept"


def test_other_containers_go_as_torch_sends_them():
    rb = ReplayBuffer(storage=SharedStorage(4), batch_size=2)
    rb.add((torch.tensor(1), torch.tensor(2.0)))
    assert [[part.tolist() for part in pair] for pair in loader_of(rb, 1)] == [[[1, 1], [2, 2]]]


def test_seeded_loader_repeats_but_two_ranks_with_one_seed_differ():
    def first_batches(rb):
        return [ids_in(sample) for sample in loader_of(rb, 2, generator=seeded())]

    rb = filled(name="run")
    ranks = [attach("run", batch_size=16) for _ in range(2)]
    assert first_batches(rb) == first_batches(rb)
    assert first_batches(ranks[0]) != first_batches(ranks[1])


def test_workers_draw_slices_and_drain_a_queue():
    rb = SharedReplayBuffer(50, batch_size=8, sampler=SharedSliceSampler(4))
    rb.extend(steps(1, range(20)))
    assert [len(slices_in(sample)) for sample in loader_of(rb, 2)] == [2, 2]
    queue = SharedReplayBuffer(50, batch_size=8, consume_after_n_samples=1)
    queue.extend(batch(range(43)))
    queue.shutdown()
    assert sorted(row for sample in loader_of(queue) for row in ids_in(sample)) == [*range(43)]


def test_waiting_worker_ends_with_its_parent(processes):
    rb, worker = SharedReplayBuffer(8, batch_size=2), shared_integers(1)

    def start_and_sleep():
        batches = iter(loader_of(rb, num_workers=1))
        worker[0] = batches._workers[0].pid
        time.sleep(DEADLINE)

    def has_ended():
        try:
            with open(f"/proc/{worker[0]}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    parent = processes.start(start_and_sleep)
    wait_for(lambda: worker[0] and rb.storage._rows.store.count(core.SAMPLE_WAITS))
    parent.kill()
    wait_for(has_ended)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"sampler": SharedPrioritizedSampler()},
        lambda: {"transform": lambda td: td.set("sum", td["observation"].sum(1)).exclude("next")},
    ],
    ids=["uniform", "prioritized", "transform"],
)
def test_batches_are_the_samples_and_are_never_reused(device, prefetch, options):
    ours, twin = (filled(generator=seeded(), **options()) for _ in range(2))
    kept = list(ours.batches(device=device, prefetch=prefetch, num_batches=12))
    assert len(kept) == 12
    for sample in kept:
        assert {value.device.type for value in sample.values(True, True)} == {device}
        assert sample.device.type == sample.get("next", sample).device.type == device
        assert_same(sample.cpu(), twin.sample())


def test_tensors_of_a_batch_behave_as_separate_ones(device):
    *_, sample = filled().batches(device=device, num_batches=2)
    weights = torch.ones(3, device=device, requires_grad=True)
    loss = (sample["observation"] * weights).sum()
    sample["index"].zero_()
    loss.backward()
    torch.save(sample, io.BytesIO())
    assert ids_in(copy.deepcopy(sample).cpu())


@tensorclass
class Extra:
    reward: torch.Tensor


def test_all_of_a_batch_is_in_the_one_block_that_is_uploaded(monkeypatch):
    uploaded, copy_block = [], Upload._copy

    def note(upload, block, tensors, offsets):
        uploaded.append([block.offset_of(tensor) for tensor in tensors])
        return copy_block(upload, block, tensors, offsets)

    monkeypatch.setattr(Upload, "_copy", note)
    monkeypatch.setattr(to_device, "BLOCK_DEVICES", {"cpu"})
    extra = Extra(reward=torch.ones(9), batch_size=[9])
    rb = SharedReplayBuffer(9, batch_size=4)
    rb.extend(TensorDict(none=torch.ones(9, 0), id=torch.arange(9), extra=extra, batch_size=[9]))
    *_, sample = rb.batches(num_batches=2, prefetch=0)
    assert uploaded[-1][:3] == [None, 0, 64]  # gathered in place
    assert (type(sample["extra"]), sample["extra"].reward.tolist()) == (Extra, [1] * 4)
    torch.save(sample, io.BytesIO())


@pytest.mark.parametrize("sampler", [RandomSampler, SharedPrioritizedSampler])
def test_usual_batch_is_gathered_straight_into_its_block(monkeypatch, sampler):
    offsets, place = [], to_device._place

    def note(tensors, block):
        offsets.append([block.offset_of(tensor) for tensor in tensors])
        return place(tensors, block)

    monkeypatch.setattr(to_device, "_place", note)
    monkeypatch.setattr(to_device, "BLOCK_DEVICES", {"cpu"})
    list(filled(sampler=sampler()).batches(num_batches=3, prefetch=0))
    assert None not in offsets[-1][:4]  # the four columns


@pytest.mark.parametrize(
    "sampler", [RandomSampler, SamplerWithoutReplacement, SharedPrioritizedSampler]
)
@pytest.mark.parametrize("generator", [lambda: None, seeded])
def test_seeded_run_does_not_depend_on_how_far_ahead_the_thread_is(sampler, generator):
    def run(prefetch):
        torch.manual_seed(0)
        rb = filled(sampler=sampler(), generator=generator())
        draws = rb.batches(prefetch=prefetch, num_batches=20)
        return [(ids_in(rows), torch.rand(1, generator=rb._rng).item()) for rows in draws]

    assert run(1) == run(8)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_thread_takes_the_callers_grad_mode(mode):
    weight = torch.ones(16, requires_grad=True)
    rb = filled(transform=lambda data: data.set("y", weight * 2))
    with mode():
        drawn, direct = next(rb.batches())["y"], rb.sample()["y"]
    assert drawn.requires_grad == direct.requires_grad
    assert drawn.is_inference() == direct.is_inference()


def test_thread_sets_the_callers_gpu_before_it_draws(monkeypatch):
    events = []
    rb = filled(transform=lambda data: events.append("drawn") or data)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    list(rb.batches(num_batches=1))
    assert events == [3, "drawn"]


@needs_gpu
def test_record_stream_keeps_a_batch_for_another_stream():
    rb, side, results = filled(batch_size=4096), torch.cuda.Stream(), []
    for sample in rb.batches(device="cuda", num_batches=50):
        side.wait_stream(torch.cuda.current_stream())
        for tensor in sample.values(True, True):
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            results.append(sample.clone())
    torch.cuda.synchronize()
    assert all(ids_in(sample.cpu()) for sample in results)


def test_batches_of_other_containers_and_leaves_go_to_the_device_too():
    rb = ReplayBuffer(storage=SharedStorage(4), batch_size=2)
    rb.add((torch.tensor(1), {"x": torch.ones(3)}))
    *_, (number, rest) = rb.batches(device="meta", num_batches=2)
    assert (number.is_meta, rest["x"].is_meta, rest["x"].shape) == (True, True, (2, 3))
    learned = filled(transform=lambda td: td.set("y", torch.ones(16, requires_grad=True)))
    assert next(learned.batches(device="meta"))["y"].is_meta


@needs_gpu
def test_batch_that_queued_work_still_needs_is_not_overwritten():
    rb, results = filled(batch_size=4096), []
    for sample in rb.batches(device="cuda", num_batches=50):
        torch.cuda._sleep(10**7)
        results.append(sample.clone())
    assert all(ids_in(sample.cpu()) for sample in results)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_wait_time_out_and_end(prefetch):
    rb = SharedReplayBuffer(50, batch_size=4, consume_after_n_samples=1)
    with pytest.raises(TimeoutError, match="no batch of 4"):
        next(rb.batches(prefetch=prefetch, timeout=0.01))
    writer = threading.Timer(0.05, lambda: (rb.extend(batch(range(10))), rb.shutdown()))
    writer.start()
    drawn = [ids_in(sample) for sample in rb.batches(prefetch=prefetch, timeout=DEADLINE)]
    assert drawn == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    writer.join(DEADLINE)

    epochs = filled(sampler=SamplerWithoutReplacement(), batch_size=300)
    for _ in range(2):
        assert [len(sample) for sample in epochs.batches(prefetch=prefetch)] == [300] * 3 + [100]


def test_leaving_the_loop_stops_the_thread_and_a_queue_loses_nothing():
    threads, rb = set(threading.enumerate()), SharedReplayBuffer(50, samples_per_insert=1)
    rb.extend(batch(range(4)))
    for _ in rb.batches(4):  # the thread now waits for more rows
        break
    assert threads.issuperset(threading.enumerate())
    queue = filled(consume_after_n_samples=1)
    assert [ids_in(next(queue.batches(2))) for _ in range(2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "bad", [{"prefetch": -1}, {"num_batches": 1.5}, {"timeout": -1}, {"batch_size": 0}]
)
def test_bad_argument_is_refused_before_the_loop(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        filled().batches(**bad)


def test_loader_works_in_a_python_with_no_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's
    rb = SharedReplayBuffer(4, batch_size=2)
    rb.extend(batch([7] * 4))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": DEADLINE}
    loader = DataLoader(
        rb.as_dataset(num_batches=1), None, collate_fn=tensordict_collate, **options
    )
    assert list(map(ids_in, loader)) == [[7, 7]]


def episodes(sampler):
    rb = SharedReplayBuffer(64, batch_size=8, sampler=sampler(), generator=seeded())
    for number in range(8):
        rb.extend(steps(number, range(2 + number)))
    return rb


AHEAD = pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler,
        SharedPrioritizedSampler,
        lambda: SharedSliceSampler(4),
        lambda: SharedSliceSampler(4, strict_length=False),
    ],
    ids=["uniform", "prioritized", "slices", "short slices"],
)


@AHEAD
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_extension_draws_ahead_with_no_python_thread_and_counts_what_is_used(sampler):
    ours, twin, threads = episodes(sampler), episodes(sampler), set(threading.enumerate())
    for sample in ours.batches(num_batches=9):
        assert_same(sample, twin.sample())
        assert threads.issuperset(threading.enumerate())
    assert ours.stats() | {"memory_bytes": 0} == twin.stats() | {"memory_bytes": 0}


@AHEAD
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short", "ignore:adding column")
def test_drawing_ahead_follows_other_calls_new_columns_and_forks(sampler, processes):
    batches = (rb := episodes(sampler)).batches()
    for _ in range(5):
        assert len(next(batches)) > 0 < len(rb.sample())
    assert processes.call(lambda: len(next(batches)) > 0)
    rb.empty()
    rb.extend(steps(9, range(8)).set("late", torch.ones(8)))
    next(batches)  # it may have been drawn before
    assert next(batches)["late"].tolist() == [1] * 8
    rb.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_loop_that_first_waits_counts_every_batch_and_shares_none_with_a_child(processes):
    rb = SharedReplayBuffer(1000, batch_size=16)
    (writer := threading.Timer(0.05, rb.extend, [batch(range(1000))])).start()
    batches = rb.batches(timeout=DEADLINE)
    for _ in range(5):
        next(batches)
    writer.join(DEADLINE)
    assert rb.stats()["sample_calls"] == 5
    assert processes.call(lambda: ids_in(next(batches))) != ids_in(next(batches))


def test_batch_after_an_evaluation_can_be_trained_on():
    (rb := SharedReplayBuffer(100)).extend({"x": torch.ones(100)})
    batches = rb.batches(8)
    with torch.inference_mode():
        next(batches)
    assert not next(batches)["x"].is_inference()

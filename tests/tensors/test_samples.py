"""A sample is its holder's own, in ordinary tensors, however it was made and copied."""

import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from tests.processes import DEADLINE, wait_for
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer
from trl_shared.tensors import pool

WIDE = 4096  # floats in a row, so that a sample of 8 is recycled


def filled(width=WIDE, rows=64, **options):
    rb = SharedReplayBuffer(rows, batch_size=8, **options)
    rb.extend(batch(range(rows), width))
    return rb


@pytest.fixture(params=["uniform", "prioritized", "the long way"])
def rb(request):
    options = {
        "prioritized": {"sampler": SharedPrioritizedSampler()},
        "the long way": {"collate_fn": lambda data: data},
    }
    return filled(**options.get(request.param, {}))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(width=st.integers(1, 70) | st.integers(250, 1100), count=st.integers(1, 40) | st.just(300))
def test_rows_of_any_width_are_copied_whole(width, count):
    rows = torch.randint(256, (50, width), dtype=torch.uint8, generator=torch.Generator())
    with SharedReplayBuffer(50) as rb:
        rb.extend({"bytes": rows})
        sample = rb.sample(count)
    assert torch.equal(sample["bytes"], rows[sample["index"]])


@pytest.mark.parametrize("rows", [5, 64, 100])
def test_short_way_and_long_way_give_the_same(rows):
    short, long = buffers = [
        SharedReplayBuffer(64, batch_size=8, generator=torch.Generator().manual_seed(1), **options)
        for options in ({}, {"collate_fn": lambda data: data})
    ]
    for rb in buffers:
        rb.extend(batch(range(rows)))
    for _ in range(3):
        ours, theirs = short.sample(return_info=True), long.sample(return_info=True)
        assert_same(ours, theirs)
        assert list(ours[0].keys(True)) == list(theirs[0].keys(True))
        assert ours[0].device == theirs[0].device
        ours[0]["next"].set("added", torch.ones(8)).lock_()
    assert short.stats() == long.stats()


def test_dropped_sample_gives_its_memory_to_the_next(rb):
    storage = weakref.ref(rb.sample()["observation"].untyped_storage())
    assert rb.sample()["observation"].untyped_storage() is storage()
    rb.close()
    assert storage() is None


HOLDS = {
    "tensor": (lambda tensor: tensor, lambda held: held),
    "view": (lambda tensor: tensor[:], lambda held: held),
    "data": (lambda tensor: tensor.data, lambda held: held),
    "array": (torch.Tensor.numpy, torch.from_numpy),
    "capsule": (torch.to_dlpack, torch.from_dlpack),
    "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "graph": (
        lambda tensor: (tensor * torch.ones(1, requires_grad=True)).sum(),
        lambda loss: loss.grad_fn.next_functions[0][0]._saved_self,
    ),
}


@pytest.mark.parametrize("how", HOLDS)
def test_memory_that_is_held_in_any_way_is_left_alone(rb, how):
    hold, look = HOLDS[how]
    tensor = rb.sample()["observation"].fill_(-1)
    held = hold(tensor)
    del tensor
    for _ in range(5):
        ids_in(rb.sample())
    assert (look(held) == -1).all()


def test_memory_that_went_to_another_process_is_left_alone(rb):
    tensor = rb.sample()["observation"].fill_(-1)
    message = multiprocessing.reduction.ForkingPickler.dumps(tensor)
    del tensor
    for _ in range(2):
        ids_in(rb.sample())
    assert (pickle.loads(message) == -1).all()


@pytest.mark.parametrize("size", [0, 1, 10**6])
def test_sample_can_be_resized(rb, size):
    rb.sample()["observation"].untyped_storage().resize_(size)
    rb.sample()["id"].resize_(size)
    sample = rb.sample()
    assert sample["observation"].untyped_storage().nbytes() == sample["observation"].nbytes
    ids_in(sample)


def test_sample_owes_nothing_to_what_was_done_with_the_last(rb):
    rb.sample()["observation"].numpy()  # which makes that storage's size final
    assert rb.sample()["observation"].resize_(9, WIDE).shape == (9, WIDE)


@pytest.mark.parametrize("size", [1, 9])
def test_spare_memory_goes_when_the_batch_size_changes(size):
    rb = SharedReplayBuffer(4)
    rb.extend(batch(range(4), WIDE))
    storage = weakref.ref(rb.sample(8)["observation"].untyped_storage())
    rb.sample(size)
    assert storage() is None


def test_torch_compile_traces_none_of_it(rb, recwarn):
    step = torch.compile(lambda: rb.sample(), backend="eager")
    for _ in range(3):
        ids_in(step())
    assert not [found for found in recwarn if "_empty_strided" in str(found.message)]


def test_sample_follows_the_mode_that_it_is_drawn_in(rb):
    for is_inference in (True, False, True, False):
        with torch.inference_mode(is_inference):
            sample = rb.sample()
        assert {value.is_inference() for value in sample.values(True, True)} == {is_inference}
        assert not sample["observation"]._is_view()
        del sample


def test_threads_never_get_the_same_memory(rb, monkeypatch):
    rb.sample()
    both, met, take = threading.Barrier(2), threading.local(), pool.reinterpret

    def take_once_both_have_seen_it_idle(*arguments):
        if not vars(met):
            met.place = both.wait(DEADLINE)
        return take(*arguments)

    monkeypatch.setattr(pool, "reinterpret", take_once_both_have_seen_it_idle)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(rb.sample, [8, 8], timeout=DEADLINE)
    assert first["observation"].data_ptr() != second["observation"].data_ptr()
    ids_in(first), ids_in(second)


def overwrite(rb):
    rows = [batch(range(first, first + 7), WIDE) for first in range(0, 70, 7)]
    while True:
        for some in rows:
            rb.extend(some)


@pytest.mark.parametrize("count", [1, 3])
def test_large_read_is_whole_on_any_number_of_threads(rb, processes, threads, count):
    processes.start(overwrite, rb)
    wait_for(lambda: rb.write_count > 1000)
    threads(count)
    rb._batch_size = None
    for _ in range(10):
        sample = rb.sample(421)
        assert len(set(ids_in(sample))) > 8
        assert ((sample["index"] >= 0) & (sample["index_generation"] >= 0)).all()


@pytest.mark.parametrize("place", [0, 200, 420])
def test_large_read_fails_whichever_thread_meets_a_dead_slot(threads, place):
    rb = SharedReplayBuffer(64)
    rb.extend(batch(range(10), WIDE))
    slots = torch.zeros(421, dtype=torch.int64)
    slots[place] = 10
    threads(3)
    with pytest.raises(IndexError, match="names no row"):
        rb.storage._rows.read(slots)


SCALARS = (
    st.booleans()
    | st.integers(-(2**65), 2**65)
    | st.sampled_from([2**24, 2**24 + 1, 2**63 - 1, 2**63, -(2**63)])
    | st.floats()
    | st.floats(width=32).map(np.float32)
    | st.floats().map(np.float64)
    | st.integers(0, 255).map(np.uint8)
    | st.booleans().map(np.bool_)
    | st.just(np.timedelta64(3, "s"))
)
DTYPES = torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64


@settings(max_examples=300)
@given(value=SCALARS, dtype=st.sampled_from(DTYPES))
def test_scalar_is_stored_or_refused_as_in_a_list_of_rows(value, dtype):
    with SharedReplayBuffer(1) as rb:
        rb.add(TensorDict(x=torch.zeros((), dtype=dtype)))
        outcomes = []
        for write in (lambda: rb.add({"x": value}), lambda: rb.extend([{"x": value}])):
            try:
                write()
                outcomes.append(rb[:]["x"].numpy().tobytes())
            except (TypeError, ValueError) as error:
                outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]

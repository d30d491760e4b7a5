"""G6: every way to hand a buffer to another process shares it."""

import gc
import multiprocessing
import os
import pickle

import cloudpickle
import pytest
import torch
from torchrl.data import TensorDictReplayBuffer

from tests.processes import DEADLINE, output_of
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, attach


def write_and_draw(rb, row):
    rb.extend(batch([row]))
    return rb.sample()["id"].tolist()


def from_queue(queue, row):
    return write_and_draw(queue.get(timeout=DEADLINE), row)


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_start_methods_and_queues(processes, method):
    rb = TensorDictReplayBuffer(storage=SharedStorage(8), batch_size=2, prefetch=1).share()
    queue = multiprocessing.get_context(method).Queue()
    children = [
        processes.start(write_and_draw, rb, 1, method=method),
        processes.start(from_queue, queue, 2, method=method),
    ]
    queue.put(rb)
    for child in children:
        assert set(child.result()) <= {1, 2}
    assert sorted(ids_in(rb[:])) == [1, 2]


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_pickle_is_small_whatever_the_buffer_holds(module):
    rb = SharedReplayBuffer(1_000_000, batch_size=10_000, prefetch=2, generator=torch.Generator())
    rb.extend(batch(range(10_000)))
    rb.sample()
    for original in (rb, rb.storage):
        pickled = module.dumps(original)
        assert len(pickled) < 4096
        clone = pickle.loads(pickled)
        rb.add(batch(1))
        assert len(clone) == len(rb)
    fresh = TensorDictReplayBuffer(storage=SharedStorage(8))
    assert vars(pickle.loads(module.dumps(fresh))).keys() == vars(fresh).keys()


@pytest.mark.slow
def test_four_separate_programs_use_one_buffer(processes):
    program = """
        import sys, trl_shared
        from tests.replay.rows import batch
        first = int(sys.argv[1])
        if first:
            rb = trl_shared.SharedReplayBuffer(100, name="run")
        else:
            rb = trl_shared.attach("run", timeout=100)
        rb.extend(batch(range(first, first + 10)))
    """
    for started in [processes.program(program, first, warm=True) for first in (0, 10, 20, 30)]:
        output_of(started)
    assert sorted(ids_in(attach("run")[:])) == list(range(40))


def test_attach_to_nothing():
    for timeout in (None, 0.05):
        with pytest.raises(FileNotFoundError, match="no buffer is named 'run'"):
            attach("run", timeout=timeout)


@pytest.mark.parametrize("seeded", [False, True])
def test_no_two_handles_draw_the_same_stream(processes, seeded):
    generator = torch.Generator().manual_seed(0) if seeded else None
    rb = SharedReplayBuffer(1000, name="run", batch_size=16, generator=generator)
    rb.extend(batch(range(1000)))
    pickled = pickle.dumps(rb)

    def draw(open_handle):
        torch.manual_seed(0)
        return tuple(open_handle().sample()["id"].tolist())

    ways = [lambda: rb, lambda: pickle.loads(pickled), lambda: attach("run", batch_size=16)] * 2
    draws = [processes.call(draw, way) for way in ways] + [draw(way) for way in ways[:3]]
    assert len(set(draws)) == len(draws)


def test_same_seed_gives_the_same_run(processes):
    def run(generator):
        torch.manual_seed(0)
        rb = SharedReplayBuffer(
            1000, batch_size=16, generator=generator and generator.manual_seed(1)
        )
        rb.extend(batch(range(1000)))
        return ids_in(rb.sample()), ids_in(processes.call(rb.sample))

    assert run(None) == run(None) != run(torch.Generator()) == run(torch.Generator())


def test_dropping_a_buffer_frees_it_without_the_collector(shared_dir):
    gc.disable()
    try:
        rb = TensorDictReplayBuffer(storage=SharedStorage(8), batch_size=2)
        write_and_draw(rb, 1)
        del rb
        assert not os.listdir(shared_dir)
    finally:
        gc.enable()


def test_child_forked_after_openmp_does_not_hang(processes):
    program = """
        import torch
        from tensordict import TensorDict
        from torchrl.data import SamplerWithoutReplacement
        from tests.processes import Processes
        from trl_shared import SharedReplayBuffer

        torch.set_num_threads(4)
        x = torch.rand(4, 100_000, dtype=torch.float64) + 1
        flat, lanes = SharedReplayBuffer(400_000), SharedReplayBuffer(400_000, ndim=2)
        narrow, slots, ones = x.float(), torch.arange(100_000), torch.zeros(100_000).long()
        def use():
            flat.extend({"x": narrow.T})
            flat.extend(TensorDict(x=x.T, batch_size=[100_000]))
            lanes.extend({"x": x})
            lanes[:, 1:] = {"x": narrow[:, 1:]}
            flat.update_if_present(index=slots, generation=ones, patch={"x": x.T})
            flat[slots] = flat[slots]
            flat.sample(100_000), lanes.sample(100_000), lanes.storage.flatten()
            flat.set_sampler(SamplerWithoutReplacement())
            flat.append_transform(lambda data: data + 1)
            flat.sample(100_000)
            return torch.get_num_threads()
        processes = Processes()
        try:
            print(processes.call(use))
        finally:
            processes.end()
    """
    assert output_of(processes.program(program, warm=True)) == "4\n"


def test_import_loads_no_torch_and_few_names(processes):
    program = """
        import sys, trl_shared
        trl_shared.unlink
        print("torch" in sys.modules, dir(trl_shared))
    """
    classes = "Dataset PrioritizedSampler PrioritizedSliceSampler ReplayBuffer SliceSampler"
    classes += " Storage Writer"
    names = ["NStep", *(f"Shared{name}" for name in classes.split()), "attach", "load", "unlink"]
    assert output_of(processes.program(program)) == f"False {names}\n"

"""What a forked child must renew, and buffers that are copied before their storage is made."""

import functools
import os
import sys

import cloudpickle
import pytest
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import trl_shared
from tests.processes import output_of
from tests.replay.episodes import slices_in, steps
from tests.replay.rows import batch
from trl_shared import SharedReplayBuffer, SharedSliceSampler, SharedStorage


def test_child_forked_after_mkl_does_not_hang(processes):
    program = """
        import torch
        from tests.processes import Processes
        from trl_shared import SharedReplayBuffer
        from trl_shared.hogwild import SharedAdam

        torch.set_num_threads(2)
        weight = torch.nn.Parameter(torch.randn(512, 512))
        weight.grad, optimizer = torch.ones(512, 512), SharedAdam([weight])
        def encode(data):
            return data.set("x", torch.fft.rfft(data["x"].exp() @ weight.detach()))
        (rb := SharedReplayBuffer(300, transform=encode)).extend({"x": torch.randn(300, 512)})
        def use():
            rb.sample(256), optimizer.step()
            return torch.get_num_threads()
        processes = Processes()
        try:
            print(use(), processes.call(use))
        finally:
            processes.end()
    """
    assert output_of(processes.program(program, warm=True)).split() == ["2", "2"]


def test_failing_fork_hook_skips_no_other(processes, monkeypatch):
    parent = os.getpid()

    class Failing(TensorDictReplayBuffer):
        def set_rng(self, generator):
            assert os.getpid() == parent
            super().set_rng(generator)

    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    _first = Failing(storage=SharedStorage(1))
    rb = SharedReplayBuffer(100, sampler=SharedSliceSampler(4, end_key=("next", "done")))
    _last = Failing(storage=SharedStorage(1))
    rb.extend(steps(0, range(4), ids=7))
    for writer in (1, 2):
        processes.call(rb.extend, steps(writer, range(4), ids=7))
    assert len(slices_in(rb.sample(400))) == 100


def make_storage(size):
    return SharedStorage(size)


FACTORIES = {
    "lambda": lambda: SharedStorage(8),
    "attribute": lambda: trl_shared.SharedStorage(8),
    "helper": lambda: make_storage(8),
    "partial": functools.partial(make_storage, 8),
    "default": lambda cls=SharedStorage: cls(8),
}


@pytest.mark.parametrize("factory", FACTORIES)
def test_storage_from_a_function_in_a_delayed_buffer_is_shared(processes, factory):
    rb = TensorDictReplayBuffer(storage=FACTORIES[factory], transform_factory=lambda: lambda x: x)
    processes.call(rb.add, batch(1))
    cloudpickle.loads(cloudpickle.dumps(rb)).add(batch(2))
    assert len(rb) == 2


def test_factory_that_hides_its_storage_gets_a_warning_in_a_copy(processes, recwarn):
    registry = {"shared": SharedStorage}
    rb = TensorDictReplayBuffer(storage=lambda: registry["shared"](8), delayed_init=True)

    def write():
        with pytest.warns(RuntimeWarning, match="share no rows"):
            rb.add(batch(1))

    processes.call(write)
    assert len(rb) == 0
    assert not [warning for warning in recwarn if "share no rows" in str(warning.message)]


def test_stock_storage_stays_delayed():
    rb = TensorDictReplayBuffer(storage=lambda: LazyTensorStorage(8), delayed_init=True)
    assert not rb.initialized

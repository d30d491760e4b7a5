"""`batches()` on an address, whose next request travels while the caller works."""

import signal
import socket
import threading

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import RandomSampler, ReplayBuffer

import trl_shared
from tests.interrupts import at_each_point
from tests.net.zeromq.conftest import connect
from tests.net.zeromq.test_signals import leaking_nothing
from tests.replay.episodes import steps
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
)


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize(
    "sampler", [RandomSampler, SharedPrioritizedSampler, lambda: SharedSliceSampler(4)]
)
def test_batches_are_the_samples(serve, sampler, encrypt):
    address = serve(local := SharedReplayBuffer(64), encrypt=encrypt).address
    local.extend(steps(1, range(40)))
    ours, twin = (
        connect(address, sampler=sampler(), generator=torch.Generator().manual_seed(0))
        for _ in "ab"
    )
    batches = ours.batches(8)
    for _ in range(6):
        assert_same(next(batches), twin.sample(8))
        assert len(ours) == 40
    assert any(thread.name == "trl_shared batches" for thread in threading.enumerate()) == encrypt
    batches.close()


@pytest.mark.parametrize("key", ["late", "index", "index_generation"])
def test_timeout_changes_no_sample(serve, key):
    """Without one, a sample takes the fast path. A plain buffer may store keys named as labels."""
    address = serve(SharedReplayBuffer(64, name="run")).address
    plain = ReplayBuffer(storage=SharedStorage(64, name="run"))
    plain.extend(TensorDict(x=torch.arange(20), batch_size=[20]))
    ours, twin = (connect(address, generator=torch.Generator().manual_seed(0)) for _ in "ab")
    for step in range(6):
        assert_same(ours.sample(8), twin.sample(8, timeout=30))
        if step == 2:
            with pytest.warns(UserWarning, match="adding"):
                plain.extend(TensorDict({"x": torch.arange(9), key: torch.ones(9).long()}, [9]))


@pytest.fixture
def served(command):
    served = command("run", "--max-size=8")
    trl_shared.attach("run").extend(batch([1, 2]))
    return served


def test_loop_outlasts_a_restart_and_times_out_on_a_paused_server(served):
    batches = connect(served.address).batches(4, timeout=1)
    next(batches)
    served.kill()
    served.start()
    assert {row for _ in range(20) for row in ids_in(next(batches))} == {1, 2}
    served.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError, match="paused"):
        list(batches)


@pytest.mark.slow
def test_ctrl_c_at_any_point_and_leaving_a_paused_server_leak_nothing(served):
    with leaking_nothing(), connect(served.address) as rb:
        for place in at_each_point(lambda: len(list(rb.batches(4, num_batches=2)))):
            assert len(rb) == 2, place
        next(batches := rb.batches(4))
        served.process.send_signal(signal.SIGSTOP)
        batches.close()


def test_forked_child_goes_on_with_a_connection_of_its_own(served, processes):
    next(batches := connect(served.address).batches(4))

    def draw():
        return {row for _ in range(200) for row in ids_in(next(batches))}

    child = processes.start(draw)
    assert draw() == child.result() == {1, 2}


@pytest.mark.parametrize("steps_before", [1, 2, 3])
def test_loop_ends_when_the_buffer_is_shut_down_and_its_server_closes(serve, steps_before):
    (local := SharedReplayBuffer(8)).add(batch(1))
    batches = (rb := connect((server := serve(local)).address, timeout=5)).batches(4)
    for _ in range(steps_before):
        next(batches)
    local.shutdown()
    server.close()
    assert len(list(batches)) <= 2
    with pytest.raises(RuntimeError, match="shut down"):
        len(rb)


def test_batch_that_was_drawn_ahead_does_not_turn_the_known_counts_back(served):
    next(batches := (rb := connect(served.address)).batches(4))
    rb.extend(batch([3, 4]))
    next(batches)
    assert rb.storage._rows.store.counts(cached=True).size == 4


def test_idle_connection_notices_that_a_machine_has_gone(served):
    (connection,) = (rb := connect(served.address)).storage._rows.store.session.link._idle
    assert (len(rb), connection._tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)) == (2, 1)

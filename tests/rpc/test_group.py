"""`serve` and `connect` between hosts."""

import concurrent.futures
import os
import pickle
import subprocess
import threading

import pytest
import torch
from torch.distributed import rpc
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, StepCounter, TransformedEnv

import trl_shared
from tests.processes import Processes, wait_for
from tests.replay.episodes import rollout, slices_in
from tests.replay.rows import batch, ids_in
from tests.rpc.conftest import connect, serve
from tests.rpc.hosts import can_make_hosts, here
from trl_shared import SharedSliceSampler, SharedStorage
from trl_shared.net import frames
from trl_shared.net.client import pipeline

needs_hosts = pytest.mark.skipif(not can_make_hosts(), reason="needs namespaces")


def in_fork(function):
    return Processes().call(function)


@needs_hosts
def test_same_script_maps_the_memory_here_and_goes_by_network_elsewhere(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.actor.start(lambda: connect(transport="auto"))  # before there is a server
    hosts.buffer0(lambda: serve(name="run"))
    assert (hosts.actor.result(), hosts.buffer0(lambda: connect(transport="auto"))) == (
        "network",
        "shm",
    )
    hosts.actor(lambda: here.rb.extend(batch([1])))
    hosts.buffer0(lambda: in_fork(lambda: here.rb.extend(batch([2]))))
    pickled = hosts.buffer0(lambda: pickle.dumps(here.rb))
    assert hosts.buffer0(lambda: in_fork(lambda: pickle.loads(pickled).transport)) == "shm"
    assert hosts.actor(lambda: ids_in(pickle.loads(pickled)[:])) == [1, 2]


@needs_hosts
def test_copy_of_the_files_at_the_same_path_is_not_taken_for_the_buffer(cluster, shared_dir):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(name="run"))
    theirs = f"/proc/{hosts.buffer0.pid}/root{shared_dir}"

    def make_a_copy():
        subprocess.run(["cp", "-a", theirs, shared_dir], check=True, timeout=60)
        # On a clone of a virtual machine, even the inode is the same.
        found = os.stat(trl_shared.attach("run").storage._rows.store.segment.path)
        return [found.st_dev, found.st_ino]

    def greet_with(inode):
        greeting = here.server._service.server_info() | {"inode": inode}
        here.server._service.server_info = lambda: greeting

    hosts.buffer0(greet_with, hosts.actor(make_a_copy))
    assert hosts.actor(lambda: connect(transport="auto")) == "network"


def test_handle_that_can_reach_neither_says_what_to_do(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(serve)
    hosts.actor(connect)
    with pytest.raises(ConnectionError, match="forked child"):
        hosts.actor(lambda: in_fork(lambda: here.rb.extend(batch([1]))))
    with pytest.raises(ConnectionError, match="not in this torch RPC group"):
        hosts.actor(lambda: connect("nobody"))
    with pytest.raises(TimeoutError, match=r"rpc\.serve"):
        hosts.buffer0(lambda: connect("actor", timeout=0.2))
    outsider = pickle.loads(hosts.actor(lambda: pickle.dumps(here.rb)))
    for call in (outsider.stats, connect, serve):
        with pytest.raises(ConnectionError, match="init_rpc"):
            call()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: trl_shared.rpc.connect(), TypeError),
        (lambda: connect([]), TypeError),
        (lambda: connect(transport="tcp"), ValueError),
        (lambda: connect(timeout=-1), ValueError),
        (lambda: trl_shared.rpc.serve(ReplayBuffer(storage=LazyTensorStorage(4))), TypeError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()


def test_remote_and_local_writers_keep_their_episodes_over_a_slow_lossy_link(cluster):
    hosts = cluster("buffer0", "actor0", "actor1", "learner", delay=0.003, loss=0.01)
    hosts.buffer0(lambda: serve(2000))

    def act(number):
        if number:
            connect(pipeline=number == 2)
        for first in range(0, 120, 3):
            here.rb.extend(rollout(number, 1, first, 3)[0])
        here.rb.flush()

    def learn():
        connect(sampler=SharedSliceSampler(5))
        while len(here.rb) < 360:
            slices_in(here.rb.sample(20, wait=True, timeout=60))
        return {(who, first) for who, first, _ in slices_in(here.rb.sample(15_000))}

    writers = [member.start(act, n) for n, member in enumerate(list(hosts.members.values())[:3])]
    assert len(hosts.learner(learn)) == 3 * 17 * 3
    for writer in writers:
        writer.result()


def test_waiters_leave_the_servers_three_threads_free_and_shutdown_wakes_them(cluster):
    hosts = cluster("buffer0", "learner")
    hosts.buffer0(lambda: serve(4, consume_after_n_samples=1))

    def crowd():
        frames.LONGEST_WAIT = trl_shared.net.client.writes.LONGEST_WAIT = 50
        connect(), here.rb.extend(batch([1, 2, 3]))
        pool = concurrent.futures.ThreadPoolExecutor(20)
        here.waits = [pool.submit(here.rb.extend, batch([4, 5])) for _ in range(10)]
        here.waits += [pool.submit(here.rb.wait_until_sampleable, 4) for _ in range(10)]

    hosts.buffer0(setattr, frames, "LONGEST_WAIT", 50)
    hosts.learner(crowd)
    wait_for(lambda: hosts.buffer0(lambda: len(here.server._service.pending._requests)) == 20, 20)
    assert (
        hosts.learner(lambda: rpc.rpc_sync("buffer0", os.getpid, timeout=10)) == hosts.buffer0.pid
    )
    assert not hosts.buffer0(lambda: here.server.wait(0.01))
    hosts.buffer0(lambda: (here.rb.shutdown(), here.server.wait()))
    outcomes = hosts.learner(
        lambda: [str(wait.exception(10) or wait.result()) for wait in here.waits]
    )
    assert all("shut down" in outcome for outcome in outcomes[:10])
    assert outcomes[10:] == ["True"] * 10  # the queue's last, short batch
    hosts.buffer0(lambda: here.server.close())
    assert not hosts.learner(lambda: here.rb.is_alive)
    with pytest.raises(RuntimeError, match="shut down"):
        hosts.learner(lambda: here.rb.add(batch(1)))


def test_errors_keep_their_type_and_message(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(4, samples_per_insert=1, tolerance=2))
    hosts.actor(connect)
    hosts.actor(lambda: here.rb.extend(batch([1, 2])))

    def errors():
        calls = (
            lambda: here.rb.sample(9),
            lambda: here.rb.extend(batch([3]), timeout=0.05),
            lambda: here.rb.extend(batch(range(9))),
            lambda: here.rb.storage._rows.read(torch.tensor([3])),
            lambda: here.rb.add({"id": 1}),
        )
        kinds = ValueError, TimeoutError, ValueError, IndexError, KeyError
        for kind, call in zip(kinds, calls, strict=True):
            with pytest.raises(kind) as error:
                call()
            yield str(error.value)

    assert hosts.actor(lambda: [*errors()]) == hosts.buffer0(lambda: [*errors()])
    hosts.buffer0(lambda: serve(1 << 38))
    with pytest.raises(OSError, match=r"needs \d+ bytes") as refusal:
        hosts.actor(lambda: connect() and here.rb.add(batch(1)))
    assert refusal.value.errno == 28


def test_client_goes_by_the_served_buffers_kind_and_name(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(name="tuples", fields=("state", "reward")))
    hosts.buffer0(lambda: trl_shared.rpc.serve(ReplayBuffer(storage=SharedStorage(4))) and None)
    with pytest.raises(ValueError, match="served here already"):
        hosts.buffer0(lambda: trl_shared.rpc.serve(here.rb))
    assert hosts.actor(lambda: connect() and (here.rb.add(torch.ones(2)), here.rb[0].tolist())) == (
        0,
        [1, 1],
    )
    hosts.actor(lambda: connect(name="tuples") and here.rb.add((1, 2.0)))
    assert hosts.buffer0(lambda: here.rb["reward"].tolist()) == [2]
    with pytest.raises(PermissionError):
        hosts.actor(lambda: connect(name="tuples", readonly=True) and here.rb.empty())
    hosts.buffer0(lambda: here.server.close())
    with pytest.raises(ConnectionError, match="has been closed"):
        hosts.actor(lambda: len(here.rb))


def test_remote_collector_writes_through(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(sampler=SharedSliceSampler(4)))

    def collect():
        connect()
        env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(10))
        for _ in Collector(env, None, frames_per_batch=15, total_frames=45, replay_buffer=here.rb):
            pass

    hosts.actor(collect)
    size, steps = hosts.buffer0(
        lambda: (len(here.rb), here.rb.sample(40)["step_count"].view(-1, 4))
    )
    assert size == 45
    assert (steps.diff() == 1).all()


def test_pipelined_writes_are_merged_ordered_bounded_and_report_their_failure(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(8, consume_after_n_samples=1))

    def write_until_held():
        pipeline.MAX_BATCHES = 5
        connect(pipeline=True)
        data = batch([0, 1])
        for first in range(0, 1000, 2):
            try:
                index = here.rb.extend(data.update_(batch([first, first + 1])), timeout=0.3)
            except TimeoutError:
                return first, index.tolist()

    accepted, index = hosts.actor(write_until_held)
    assert (18 < accepted <= 8 + 20, index) == (True, [-1, -1])
    with pytest.raises(TimeoutError, match="on their way"):
        hosts.actor(lambda: here.rb.flush(0.05))
    hosts.actor.start(lambda: here.rb.flush())
    taken = hosts.buffer0(
        lambda: [ids_in(here.rb.sample(1, wait=True))[0] for _ in range(accepted)]
    )
    assert (taken, hosts.actor.result()) == (list(range(accepted)), None)

    hosts.buffer0(lambda: here.rb.shutdown())
    hosts.actor(lambda: here.rb.extend(batch([1, 2])))
    with pytest.raises(RuntimeError, match=r"shut down.*2 rows of earlier pipelined writes"):
        hosts.actor(lambda: here.rb.close())


def test_batches_past_one_request_go_in_pieces(cluster, monkeypatch):
    monkeypatch.setattr("trl_shared.ring.schema.PIECE_BYTES", 100)
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(20))

    def use():
        connect(sampler=trl_shared.SharedPrioritizedSampler(eps=0))
        index = here.rb.extend(batch(range(25)).set("td_error", torch.arange(25) == 23))
        here.rb[5:] = batch(range(50, 65))
        return index.tolist(), ids_in(here.rb[:]), ids_in(here.rb.sample(2))

    assert hosts.actor(use) == ([*range(20), *range(5)], [*range(20, 25), *range(50, 65)], [23, 23])


def test_large_batch_crosses_as_a_tensor_and_is_the_callers_own(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(serve)

    def use():
        connect()
        here.rb.extend(batch(range(80), width=1000).set("nothing", torch.ones(80, 0)))
        first = here.rb.sample(90)
        here.rb.sample(90).zero_()
        first["index"].zero_()
        return len(ids_in(pickle.loads(pickle.dumps(first)))), first["nothing"].shape

    assert hosts.actor(use) == (90, (90, 0))


def test_mismatched_versions_are_refused(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(serve)
    hosts.buffer0(setattr, frames, "_PREFIX", b"TRLS\x09\x00")
    with pytest.raises(ConnectionError, match=r"version 9 .* version 2; install the same"):
        hosts.actor(connect)


def test_pipelined_writes_come_before_an_edits_index_and_flush_outruns_other_threads(cluster):
    hosts = cluster("buffer0", "actor", delay=0.005)
    hosts.buffer0(serve)

    def use():
        connect(pipeline=True)
        for row in range(5):
            here.rb.extend(batch([row]))
        here.rb[-1] = batch(77)
        edited, stop = ids_in(here.rb[:]), threading.Event()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(lambda: [here.rb.extend(batch([0])) for _ in iter(stop.is_set, True)])
            try:
                wait_for(lambda: here.rb.write_count > 9)
                here.rb.flush(10)
            finally:
                stop.set()
        return edited

    assert hosts.actor(use) == [0, 1, 2, 3, 77]


def test_each_thread_that_lost_pipelined_rows_is_told(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve() or here.rb.extend(batch([0])))
    hosts.actor(lambda: (connect(pipeline=True), here.rb.extend(batch([1])), here.rb.flush()))
    hosts.buffer0(lambda: here.rb.shutdown())

    def lose_and_flush():
        here.rb.extend(batch([2]))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert "shut down" in str(pool.submit(here.rb.flush).exception())
        here.rb.flush()

    with pytest.raises(RuntimeError, match="1 rows of earlier pipelined writes"):
        hosts.actor(lose_and_flush)
    hosts.actor(lambda: here.rb.flush())

"""Dead clients, dead servers and cut links."""

import itertools
import os
import signal
import time

import pytest

from tests.processes import DEADLINE, output_of, wait_for
from tests.replay.episodes import slices_in, steps
from tests.replay.rows import batch, ids_in
from tests.rpc.conftest import connect, serve
from tests.rpc.hosts import here
from trl_shared import SharedSliceSampler
from trl_shared.rpc import group

CALLS = {
    "extend": lambda: here.rb.extend(batch([1])),
    "sample": lambda: here.rb.sample(2, wait=True),
    "len": lambda: len(here.rb),
    "edit": lambda: here.rb.set_at_("id", 0, 0),
}


def write_for_ever(first):
    connect()
    for row in itertools.count(first, 50):
        here.rb.extend(batch(range(row, row + 50), width=500))


def test_others_go_on_when_clients_are_killed_mid_call(cluster):
    hosts = cluster("buffer0", "actor0", "actor1", "waiter", "learner")
    hosts.buffer0(lambda: serve(500, samples_per_insert=1, tolerance=100))
    hosts.actor0.start(write_for_ever, 0), hosts.actor1.start(write_for_ever, 10**6)
    hosts.waiter.start(lambda: connect() and here.rb.sample(200, wait=True))
    hosts.learner(connect)

    def learn():
        return [row for _ in range(60) for row in ids_in(here.rb.sample(40, wait=True, timeout=30))]

    for victim in (hosts.waiter, hosts.actor0):
        hosts.learner.start(learn)
        time.sleep(0.05)
        victim.kill()
        hosts.learner.result()
    assert min(hosts.learner(learn)[-40:]) >= 10**6
    assert hosts.learner(lambda: here.rb.write_count) % 50 == 0


def test_dead_server_is_a_connection_error_even_for_a_waiter(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(min_size=9))
    hosts.actor(lambda: connect() and here.rb.extend(batch([1])))
    hosts.actor.start(CALLS["sample"])
    wait_for(lambda: hosts.buffer0(lambda: len(here.server._service.pending._requests)))
    hosts.buffer0.kill()
    with pytest.raises(ConnectionError, match="'buffer0' has died"):
        hosts.actor.result()
    for name, call in CALLS.items():
        with pytest.raises(ConnectionError) as error:
            hosts.actor(call)
        assert ("outcome of this write is unknown" in str(error.value)) == (name == "extend")


def test_cut_link_is_a_timeout_that_ctrl_c_and_exit_need_not_wait_for(cluster):
    hosts = cluster("buffer0", "brief", "patient")
    hosts.buffer0(serve)
    hosts.brief(lambda: connect(timeout=1) and here.rb.extend(batch([1])))
    hosts.patient(lambda: connect(timeout=1000) and here.rb.extend(batch([1])))
    hosts.cut()

    hosts.brief.start(CALLS["extend"])
    with pytest.raises(TimeoutError, match="outcome of this write is unknown"):
        hosts.patient(lambda: here.rb.extend(batch([1]), timeout=0.2))
    with pytest.raises(TimeoutError, match="outcome of this write is unknown"):
        hosts.brief.result()
    hosts.brief.start(CALLS["sample"])
    for member in (
        hosts.patient.start(lambda: here.rb.sample(2, wait=True, timeout=0.2)),
        hosts.brief,
    ):
        with pytest.raises(TimeoutError, match="did not answer"):
            member.result()

    hosts.patient(lambda: signal.signal(signal.SIGINT, signal.default_int_handler) and None)
    hosts.patient.start(CALLS["len"])
    time.sleep(0.2)
    os.kill(hosts.patient.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        hosts.patient.result()
    hosts.patient.start(None).process.join(DEADLINE)
    assert hosts.patient.process.exitcode == 0


def test_steps_after_a_write_of_unknown_outcome_continue_no_episode(cluster):
    hosts = cluster("buffer0", "actor")
    hosts.buffer0(lambda: serve(sampler=SharedSliceSampler(2)))
    hosts.actor(lambda: connect(timeout=1) and here.rb.extend(steps(1, [0, 1])))

    def lose_the_next_request():
        group.router.answer = lambda _: (delattr(group.router, "answer"), time.sleep(1.5))

    hosts.buffer0(lose_the_next_request)
    with pytest.raises(TimeoutError):
        hosts.actor(lambda: here.rb.extend(steps(1, [2, 3])))
    hosts.actor(lambda: here.rb.extend(steps(1, [4, 5])))
    assert set(hosts.buffer0(lambda: slices_in(here.rb.sample(100)))) == {(1, 0, 2), (1, 4, 2)}


def test_timeout_that_may_have_cost_a_queue_a_batch_is_no_plain_timeout(cluster):
    hosts = cluster("buffer0", "learner")
    hosts.buffer0(lambda: serve(consume_after_n_samples=1) or here.rb.extend(batch(range(8))))
    hosts.learner(lambda: connect(timeout=1) and here.rb.sample(2))
    hosts.cut()
    with pytest.raises(ConnectionError, match="may have been lost"):
        hosts.learner(CALLS["sample"])


def test_scripts_end_cleanly_with_requests_on_their_way(processes, tmp_path):
    program = """
        import sys, time, trl_shared
        from tests.replay.rows import batch
        from tests.rpc.hosts import join_group

        rank = int(sys.argv[1])
        join_group(f"worker{rank}", rank, 2, sys.argv[2])
        if rank == 0:
            rb = trl_shared.SharedReplayBuffer(4, consume_after_n_samples=1)
            trl_shared.rpc.serve(rb)
            sys.stdin.read()
        else:
            rb = trl_shared.rpc.connect(worker="worker0", transport="network", pipeline=True)
            for _ in range(3):
                rb.extend(batch(range(4)))
            time.sleep(0.2)
    """
    store = tmp_path / "store"
    server, client = (processes.program(program, rank, store, warm=True) for rank in (0, 1))
    output_of(client)
    output_of(server)

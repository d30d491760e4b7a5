import copy
import os
import pickle

import numpy as np
import pytest

import trl_shared
from tests.processes import wait_for
from trl_shared.hogwild import SharedCounter


def crossings(counter, step):
    sums = [counter.add(step) for _ in range(200_000)]
    return [new // 500 for new in sums if new // 500 > (new - step) // 500]


def test_exactly_one_worker_crosses_each_multiple(processes):
    counter = SharedCounter()
    workers = [processes.start(crossings, counter, step) for step in (1, 1, 3, 5)]
    crossed = sorted(multiple for worker in workers for multiple in worker.result())
    assert counter.value == 2_000_000
    assert crossed == list(range(1, 4001))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_shares_it(processes, method):
    counter = SharedCounter(5)
    assert processes.call(counter.add, 2, method=method) == counter.value == 7


def test_a_pickle_and_a_name_share_it_and_a_deep_copy_does_not(shared_dir):
    counter = SharedCounter(3, name="steps")
    assert pickle.loads(pickle.dumps(counter)).add() == 4
    assert SharedCounter(100, name="steps").add(np.int32(-2)) == 2
    assert (copy.deepcopy(counter).add(), counter.value) == (3, 2)
    trl_shared.unlink("steps")
    del counter
    assert not os.listdir(shared_dir)


def test_killed_workers_block_nobody(processes):
    counter = SharedCounter()
    for _ in range(10):
        start = counter.value
        worker = processes.start(lambda: all(iter(counter.add, None)))
        wait_for(lambda start=start: counter.value > start)
        worker.kill()
        assert counter.value + 1 == counter.add()


@pytest.mark.parametrize(
    ("bad", "error"), [(1.5, TypeError), ("1", TypeError), (2**63 - 1, OverflowError)]
)
def test_a_refused_add_changes_nothing(bad, error):
    counter = SharedCounter(1)
    with pytest.raises(error):
        counter.add(bad)
    assert counter.value == 1


def test_a_buffers_name_is_refused():
    trl_shared.SharedReplayBuffer(4, name="run")
    with pytest.raises(ValueError, match="shared buffer, not of a counter"):
        SharedCounter(name="run")

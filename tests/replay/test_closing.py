"""A handle is closed, or its files are removed, while it is in use."""

import itertools
import os
import pickle
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import DEADLINE
from tests.replay.rows import batch
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, attach

KINDS = {
    "uniform": dict,
    "prioritized": lambda: {"sampler": SharedPrioritizedSampler()},
    "compressed": lambda: {"compress": ["observation"]},
    "prefetching": lambda: {"prefetch": 2},
    "limited": lambda: {"samples_per_insert": 1e6},
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_threads_get_the_closed_error_and_no_file_is_left(kind, shared_dir):
    def repeat(work):
        with pytest.raises(ValueError, match="is closed"):  # noqa: PT012
            for count in itertools.count(1):
                work(count)

    choice = random.Random(0)
    for _ in range(20):
        rb = SharedReplayBuffer(4000, batch_size=4, **KINDS[kind]())
        rb.extend(batch([0], 64))
        calls = [lambda n, rb=rb: rb.extend(batch(range(16 * n), 64)), lambda _, rb=rb: rb.sample()]
        with ThreadPoolExecutor(4) as pool:
            threads = [pool.submit(repeat, call) for call in calls * 2]
            time.sleep(choice.random() * 0.01)
            rb.close()
            for thread in threads:
                thread.result(DEADLINE)
        assert not os.listdir(shared_dir)


def test_buffer_whose_files_were_removed_says_so_and_can_be_saved(shared_dir, tmp_path):
    rb, unwritten = SharedReplayBuffer(1000, name="run"), SharedReplayBuffer(8)
    rb.extend(batch([1, 2]))
    idle = attach("run")
    (text := SharedReplayBuffer(8)).add({"text": "a"})
    shutil.rmtree(shared_dir)
    for call in (
        lambda: rb.extend(batch(range(500))),
        lambda: idle.add(batch(3)),
        lambda: unwritten.add(batch(3)),
        lambda: text.add({"text": "b" * 10**6}),
        lambda: pickle.dumps(rb),
    ):
        with pytest.raises(FileNotFoundError, match="removed while it was in use"):
            call()
    rb.dumps(tmp_path)
    assert SharedReplayBuffer(8, resume_from=tmp_path)["id"].tolist() == [1, 2]

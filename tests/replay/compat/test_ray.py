"""A buffer is an ordinary argument to Ray's tasks and actors."""

import os
import signal
import sys

import numpy as np
import pytest
import torch
from torchrl.data import RayReplayBuffer, TensorDictReplayBuffer

from tests.offline import check_offline
from tests.processes import DEADLINE
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage

FIELDS = "state", "action", "reward", "next_state", "done"


class Pusher:
    def __init__(self, rb):
        self.rb = rb

    def push(self, first, lists):
        for start in range(first, first + 40 * lists, 40):
            self.rb.extend([row(number) for number in range(start, start + 40)])
        return os.getpid()


def row(number):
    state = np.full(200, float(number))
    return state, np.full(38, number), float(number), -state, number % 2 == 1


def numbers_in(data):
    numbers = data["action"][:, 0]
    assert (data["state"] == numbers[:, None]).all()
    assert (data["next_state"] == -data["state"]).all()
    assert (data["reward"] == numbers).all()
    assert (data["done"] == (numbers % 2 == 1)).all()
    return numbers.tolist()


def on_ray(test):
    import ray

    check_offline()
    options = {"include_dashboard": False, "object_store_memory": 80 << 20}
    ray.init(address="local", num_cpus=1, _node_ip_address="127.0.0.1", **options)
    try:
        test(ray, lambda futures: ray.get(futures, timeout=3 * DEADLINE))
    finally:
        ray.shutdown()


def tasks_and_actors(ray, get):
    rb = SharedReplayBuffer(8, batch_size=2)
    task = ray.remote(lambda rb, number: rb.extend(batch([number])))
    get([task.remote(rb, 1), task.remote(ray.put(rb), 2)])
    options = {"replay_buffer_cls": TensorDictReplayBuffer, "remote_config": {"num_cpus": 0}}
    service = RayReplayBuffer(storage=rb.storage, **options)
    index, patch = service.extend(batch([9])), dict(batch([3]).items(True, True))
    service.update_if_present(index=index, generation=0 * index, patch=patch)
    assert sorted(ids_in(rb[:])) == [1, 2, 3]

    rb = SharedReplayBuffer(100_000, fields=FIELDS, batch_size=256)
    actors = [ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)(Pusher).remote(rb)]
    actors += [ray.remote(num_cpus=0)(Pusher).remote(rb) for _ in range(2)]
    pushing = [actor.push.remote(4000 * number, 100) for number, actor in enumerate(actors)]
    while len(ray.wait(pushing, num_returns=len(pushing), timeout=0.05)[0]) < len(pushing):
        numbers_in(rb.sample(wait=True, timeout=3 * DEADLINE))

    os.kill(killed := get(pushing)[0], signal.SIGKILL)
    assert get(actors[0].push.remote(12_000, 1)) != killed
    assert sorted(numbers_in(rb[:])) == list(range(12_040))


@pytest.mark.slow
def test_tasks_actors_and_a_restarted_actor(run_with_ray):
    # In a program of its own: Ray leaves threads behind, and later tests fork.
    source = "from tests.replay.compat.test_ray import *; on_ray(tasks_and_actors)"
    done = run_with_ray([sys.executable, "-c", source], capture_output=True, timeout=280)
    assert done.returncode == 0, done.stderr.decode()


def ray_collector(ray, _):
    from torchrl.collectors.distributed import RayCollector
    from torchrl.envs import PendulumEnv

    here = SharedReplayBuffer(1000)
    options = {"remote_config": {"num_cpus": 0}}
    rb = TensorDictReplayBuffer(
        storage=here.storage, service_backend="ray", service_backend_options=options
    )
    sizes = {"frames_per_batch": 20, "total_frames": 80, "remote_configs": {"num_cpus": 0}}
    collector = RayCollector([PendulumEnv] * 2, None, replay_buffer=rb, **sizes)
    assert set(collector) == {None}
    steps = here[:80].view(4, 20)
    assert len(here) >= 80
    assert torch.equal(steps["th"][:, 1:], steps["next", "th"][:, :-1])
    collector.shutdown()


@pytest.mark.slow
def test_ray_collector_fills_a_storage_that_the_learner_reads_directly(run_with_ray):
    source = "from tests.replay.compat.test_ray import *; on_ray(ray_collector)"
    done = run_with_ray([sys.executable, "-c", source], capture_output=True, timeout=280)
    assert done.returncode == 0, done.stderr.decode()


def first_batch_of_the_replay_service():
    rb, data = TensorDictReplayBuffer(storage=SharedStorage(8)), batch([1])
    rb._start_distributed_service({})
    rb._bootstrap_distributed_extend(data)
    rb._shutdown_distributed_service()
    assert (ids_in(rb[:]), "index" in data) == ([1], False)


@pytest.mark.slow
def test_replay_service_binds_to_the_keys_that_its_clients_send(run_with_ray):
    """What `transport="distributed"` runs in the actor. It listens on every interface."""
    source = "from tests.replay.compat.test_ray import *; first_batch_of_the_replay_service()"
    done = run_with_ray([sys.executable, "-c", source], capture_output=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr.decode()

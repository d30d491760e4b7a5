"""TorchRL's own collectors and trainer hook, writing to a buffer that starts empty."""

import contextlib
import functools
import multiprocessing
import os
import signal

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import (
    Composite,
    PrioritizedSampler,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv
from torchrl.trainers import ReplayBufferTrainer, Trainer

from tests.processes import DEADLINE, wait_for
from trl_shared import SharedStorage

pytestmark = pytest.mark.filterwarnings("ignore:A SliceSampler is used with a multi-process")

EPISODE, FRAMES = 13, 400
SAMPLERS = {
    "uniform": RandomSampler,
    "prioritized": lambda: PrioritizedSampler(10**5, 0.7, 0.5),
    "slices": lambda: SliceSampler(slice_len=4),
}


class Counting(EnvBase):
    """Observes a number that no other environment has, and how many steps it has ever taken."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded([2], dtype=torch.int64))
        self.action_spec, self.reward_spec = Unbounded([1]), Unbounded([1])
        self._name, self._count = int.from_bytes(os.urandom(6), "big"), 0

    def _reset(self, _):
        return TensorDict(observation=[self._name, self._count])

    def _step(self, _):
        self._count += 1
        done = [self._count % EPISODE == 0]
        return self._reset(None).update({"reward": [0.0], "done": done, "terminated": done})

    def _set_seed(self, seed):
        pass


ENVS = {
    "plain": Counting,
    "serial": functools.partial(SerialEnv, 2, Counting),
    "parallel": functools.partial(ParallelEnv, 2, Counting),
}


@contextlib.contextmanager
def collecting(kind, env, rb, method="fork", policy=None, **options):
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    envs = ENVS[env] if kind is Collector else [ENVS[env]] * 2
    collector = kind(envs, policy, frames_per_batch=20, replay_buffer=rb, **options)
    try:
        yield collector
    finally:
        collector.async_shutdown(DEADLINE)
        multiprocessing.set_start_method(before, force=True)


def buffer_for(env, sampler):
    storage = SharedStorage(10**5, ndim=1 if env == "plain" else 2)
    return TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler](), batch_size=64)


def check_frames(rb, sampler):
    """Each environment's steps are all there, once and in order."""
    frames = rb[:].reshape(-1)
    names, counts = frames["observation"].T
    assert torch.equal(frames["next", "observation"][:, 1], counts + 1)
    for name in names.unique():
        own = counts[names == name]
        assert own.tolist() == [*range(own[0], own[0] + len(own))]
    sample = rb.sample()
    if sampler == "slices":
        steps = sample["observation"].view(16, 4, 2)
        assert (steps.diff(dim=1) == torch.tensor([0, 1])).all()
        assert not sample["next", "terminated"].view(16, 4)[:, :-1].any()
    if sampler == "prioritized":
        rb.update_tensordict_priority(sample[:1].set("td_error", torch.tensor([1e30])))
        assert (rb.sample()["observation"] == sample["observation"][0]).all()
    return len(names.unique())


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("env", ["plain", "serial"])
@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])
def test_iterated(kind, env, sampler):
    rb = buffer_for(env, sampler)
    with collecting(kind, env, rb, total_frames=FRAMES) as collector:
        assert set(collector) == {None}
    # An asynchronous worker may be a batch ahead when the count is reached.
    assert 0 <= len(rb) - FRAMES <= 40 * (kind is MultiAsyncCollector)
    check_frames(rb, sampler)


@pytest.mark.parametrize(
    ("kind", "env", "sampler", "method"),
    [
        (Collector, "plain", "prioritized", "fork"),
        (Collector, "parallel", "slices", "fork"),
        (MultiSyncCollector, "parallel", "uniform", "fork"),
        (MultiSyncCollector, "plain", "slices", "fork"),
        (MultiAsyncCollector, "parallel", "slices", "fork"),
        (MultiAsyncCollector, "plain", "prioritized", "spawn"),
    ],
)
@pytest.mark.usefixtures("warm_spawn")
def test_started(kind, env, sampler, method):
    rb = buffer_for(env, sampler)
    with collecting(kind, env, rb, method) as collector:
        collector.start()
        assert len(rb.sample(wait=True, timeout=DEADLINE)) == 64
        wait_for(lambda: len(rb) >= FRAMES)
    check_frames(rb, sampler)


@pytest.mark.filterwarnings("ignore:adding column")
def test_policy_adds_keys_after_a_warm_up():
    policy = TensorDictModule(lambda x: (x[:1].float(),) * 2, ["observation"], ["loc", "action"])
    rb, options = (
        buffer_for("plain", "uniform"),
        {"total_frames": FRAMES, "init_random_frames": 100},
    )
    with collecting(MultiSyncCollector, "plain", rb, policy=policy, **options) as collector:
        assert set(collector) == {None}
    data = rb[:]
    has_loc = data["loc"].any(-1)
    assert 0 < has_loc.sum() < len(data) >= FRAMES
    assert torch.equal(data["loc"][has_loc], data["action"][has_loc])


def test_whole_trajectories_of_batched_environments_go_to_a_flat_buffer():
    rb = buffer_for("plain", "slices")
    options = {"total_frames": FRAMES, "replay_write_mode": "trajectory"}
    with collecting(MultiSyncCollector, "serial", rb, **options) as collector:
        list(collector)
    assert len(rb) % EPISODE == 0
    assert check_frames(rb, "slices") == 4


def test_killed_worker_stops_neither_the_other_nor_the_learner(processes):
    def run():
        rb = buffer_for("plain", "uniform")
        multiprocessing.set_start_method("fork", force=True)
        # With no lock of the collector's own, which it takes only as an episode ends.
        globals()["EPISODE"] = 10**9
        collector = MultiAsyncCollector([Counting] * 2, None, frames_per_batch=1, replay_buffer=rb)
        try:
            assert not [v for v in vars(rb).values() if "multiprocessing" in type(v).__module__]
            collector.start()
            wait_for(lambda: len(rb) > 50 and len(rb["observation"][:, 0].unique()) == 2)
            os.kill(collector.procs[0].pid, signal.SIGKILL)
            goal = len(rb) + 100
            wait_for(lambda: len(rb.sample()) and len(rb) > goal)
        finally:
            for worker in collector.procs:
                worker.kill()
        return check_frames(rb, "uniform")

    assert processes.call(run) == 2


class Loss(torch.nn.Linear):
    def forward(self, sample):
        sample["td_error"] = sample["observation"][:, 1] * 1.0
        return TensorDict(loss=super().forward(sample["action"]).sum())


@pytest.mark.parametrize("iterate", [False, True])
def test_trainer_writes_samples_and_updates_priorities(iterate):
    rb, loss = buffer_for("plain", "prioritized"), Loss(1, 1)
    trainer = Trainer(
        collector=Collector(Counting, None, frames_per_batch=20, total_frames=100),
        total_frames=100,
        frame_skip=1,
        optim_steps_per_batch=4,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        progress_bar=False,
    )
    ReplayBufferTrainer(rb, flatten_tensordicts=True, iterate=iterate).register(trainer)
    trainer.train()
    assert (len(rb), rb.stats()["sample_calls"]) == (100, 20)
    assert len(rb.sample()["priority_weight"].unique()) > 10

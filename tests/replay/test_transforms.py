"""n-step returns, frame stacks and next states, against values worked out from the episodes."""

import pickle
import threading

import pytest
import torch
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs.transforms import CatFrames, MultiStepTransform, NextStateReconstructor

from tests.replay.episodes import observation, rollout, steps
from trl_shared import SharedReplayBuffer, SharedSliceSampler, SharedStorage

N, GAMMA, TIME = 3, 0.5, 24

pytestmark = pytest.mark.filterwarnings("ignore:The last dimension")


def full_rollout(writer, envs, first, count):
    data = rollout(writer, envs, first, count)
    data["next", "observation"] = data["observation"] + 1
    data["length"] = (7 + 2 * torch.arange(envs)[:, None]).expand(envs, count)
    return data


def assert_n_step_values(rb, writers, envs):
    data = rb.storage[:].reshape(-1)
    assert len(data) == len(data["observation"].unique()) == writers * envs * (TIME - N)
    who, step = data["who"], data["step"]
    ahead = (data["length"] - step).clamp(max=N)
    rewards = [GAMMA**k * (observation(who, step + k) % 7) * (k < ahead[:, None]) for k in range(N)]
    torch.testing.assert_close(data["next", "reward"], sum(rewards))
    assert torch.equal(data["next", "observation"], observation(who, step + ahead))
    torch.testing.assert_close(data["gamma"], GAMMA**ahead)


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("by", ["process", "thread"])
def test_n_step_returns_of_writers_that_use_their_batch_again(by, envs, processes):
    rb = SharedReplayBuffer(200, ndim=envs, transform=MultiStepTransform(N, GAMMA))
    turn = (threading if by == "thread" else torch.multiprocessing.get_context("fork")).Barrier(3)

    def write(writer):
        data = full_rollout(writer, envs, 0, 4).clone()
        for first in range(0, TIME, 4):
            data.update_(full_rollout(writer, envs, first, 4))
            rb.extend(data if envs > 1 else data[0])
            turn.wait(60)

    if by == "process":
        for child in [processes.start(write, writer) for writer in range(3)]:
            child.result()
    else:
        threads = [threading.Thread(target=write, args=[writer]) for writer in range(3)]
        for action in (threading.Thread.start, lambda thread: thread.join(60)):
            list(map(action, threads))
    assert_n_step_values(rb, 3, envs)


def test_n_step_returns_of_single_rows_that_are_refused_and_tried_again():
    rb = SharedReplayBuffer(
        50, transform=MultiStepTransform(N, GAMMA), samples_per_insert=1, tolerance=2
    )
    refusals = 0
    for row in full_rollout(0, 1, 0, TIME)[0]:
        try:
            rb.add(row, timeout=0)
        except TimeoutError:
            refusals += 1
            rb.sample(2)
            rb.add(row)
    assert refusals
    assert_n_step_values(rb, 1, 1)


def interleaved(rb, envs=1):
    """Two writers with the same trajectory ids take turns."""
    writers = [pickle.loads(pickle.dumps(ReplayBuffer(storage=rb.storage))) for _ in range(2)]
    for first in range(0, TIME, 3):
        for number, writer in enumerate(writers):
            data = rollout(number, envs, first, 3)
            data["next", "frame"] = (frame := data["observation"]) + 1
            writer.extend(data.set("frame", frame) if envs > 1 else data.set("frame", frame)[0])
    return rb


@pytest.mark.local_only("it builds its own storage")
def test_frame_stacks_from_torchrls_own_transform_and_sampler():
    frames = CatFrames(N, dim=-1, in_keys=["frame"], out_keys=["stack"], reset_key="_reset")
    transform, sampler = frames.make_rb_transform_and_sampler(64)
    rb = ReplayBuffer(storage=SharedStorage(40), sampler=sampler, transform=transform)
    data = interleaved(rb).sample(64)
    assert torch.equal(data["stack"], data["frame"] + torch.arange(1 - N, 1))
    assert torch.equal(data["next", "stack"], data["stack"] + 1)
    assert torch.equal(data["next", "done"][:, 0], data["step"] == 6)


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_frame_stacks_stop_at_the_start_of_a_slice(layout):
    frames = CatFrames(N, dim=-1, in_keys=["frame"], out_keys=["stack"])
    sampler = SharedSliceSampler(4, output_layout=layout)
    data = interleaved(SharedReplayBuffer(40, sampler=sampler, transform=frames)).sample(64)
    back = (torch.arange(4)[:, None] + torch.arange(1 - N, 1)).clamp(min=0)
    assert torch.equal(data["stack"].view(16, 4, N), data["frame"].view(16, 4, 1)[:, :1] + back)


@pytest.mark.parametrize("envs", [1, 2])
def test_frame_stacks_of_indexed_rows_hold_no_other_writers_frames(envs):
    frames = CatFrames(N, dim=-1, in_keys=["frame"], out_keys=["stack"])
    data = interleaved(SharedReplayBuffer(40 * envs, ndim=envs, transform=frames), envs)[:]
    assert set((data["frame"] - data["stack"]).unique().tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    "is_plain",
    [False, pytest.param(True, marks=pytest.mark.local_only("it builds its own storage"))],
)
@pytest.mark.parametrize("done_key", [("next", "done"), None])
def test_next_state_is_right_inside_a_slice_and_absent_at_its_end(is_plain, done_key):
    options = {
        "sampler": SharedSliceSampler(4),
        "transform": NextStateReconstructor(done_key=done_key),
    }
    rb = (
        ReplayBuffer(storage=SharedStorage(40), **options)
        if is_plain
        else SharedReplayBuffer(40, **options)
    )
    data = interleaved(rb).sample(400).reshape(-1, 4)
    assert torch.equal(data["next", "observation"][:, :3], data["observation"][:, :3] + 1)
    assert data["next", "observation"][:, 3].isnan().all()
    assert set(data["next"].keys()) <= {
        "done",
        "reward",
        "frame",
        "observation",
        "truncated",
        "terminated",
    }


@pytest.mark.parametrize("read", ["uniform", "in order", "indexed"])
def test_next_state_is_right_or_absent_however_rows_are_read(read):
    sampler = SamplerWithoutReplacement(shuffle=False) if read == "in order" else None
    rb = SharedReplayBuffer(40, sampler=sampler, transform=NextStateReconstructor())
    data = interleaved(rb)[:] if read == "indexed" else interleaved(rb).sample(6000)
    known = data[~data["next", "observation"].isnan()[:, 0]]
    assert len(known) > 10
    assert torch.equal(known["next", "observation"], known["observation"] + 1)


def test_one_step_of_many_environments():
    frames = CatFrames(N, dim=-1, in_keys=["observation"], out_keys=["stack"])
    rb = SharedReplayBuffer(9, transform=frames)
    rb.extend(data := steps([1, 2], 0, ids=[0, 1]))
    assert torch.equal(rb[:]["stack"], data["observation"].expand(2, N))
    with pytest.warns(UserWarning, match="ndim=2"):
        SharedReplayBuffer(9, transform=MultiStepTransform(N, GAMMA)).extend(data)


def test_other_transforms_see_the_stored_flags():
    seen = []
    rb = SharedReplayBuffer(9, sampler=SharedSliceSampler(2), transform=NextStateReconstructor())
    rb.append_transform(lambda data: seen.append(data["next", "done"].any()) or data)
    rb.extend(steps(1, range(5), ids=0))
    assert rb.sample(4)["next", "done"].any()
    assert seen == [False]

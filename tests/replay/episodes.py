"""Self-checking steps. "who" is unique to an episode; its trajectory id need not be."""

import functools
import itertools
import pickle

import torch
from tensordict import TensorDict

from tests.processes import DEADLINE, wait_for
from trl_shared.rows.episodes import read_steps


def observation(who, step):
    return (who * 1000 + step).double()[..., None]


def steps(who, step, last=None, ids=None):
    """`last` is the step at which the episode is done."""
    who, step = torch.broadcast_tensors(torch.as_tensor(who), torch.as_tensor(step))
    done = (step == (-1 if last is None else torch.as_tensor(last)))[..., None]
    data = {
        "who": who.clone(),
        "step": step.clone(),
        "observation": observation(who, step),
        "next": {"done": done, "reward": observation(who, step) % 7},
    }
    if ids is not None:
        data["collector"] = {"traj_ids": torch.as_tensor(ids).expand_as(who).clone()}
    return TensorDict(data, who.shape)


def rollout(writer, envs, first, count, with_ids=True):
    """`[envs, count]` steps from time `first`. Each writer's trajectory ids start at 0."""
    env, time = torch.arange(envs)[:, None], torch.arange(first, first + count)
    length = 7 + 2 * env
    ids = time // length * envs + env
    return steps(writer * 10**7 + ids, time % length, length - 1, ids if with_ids else None)


def slices_in(data):
    """(who, first step, length) of each, by the markers, having checked that it is consecutive."""
    assert torch.equal(data["observation"], observation(data["who"], data["step"]))
    ends = data["next", "truncated"].flatten().nonzero()[:, 0] + 1
    assert ends[-1] == len(data)
    found = []
    for who, step in zip(
        *(data[key].tensor_split(ends[:-1]) for key in ("who", "step")), strict=True
    ):
        assert (who == who[0]).all(), "a slice mixes episodes"
        assert (step.diff() == 1).all(), "a slice skips or repeats a step"
        found.append((int(who[0]), int(step[0]), len(step)))
    return found


def assert_drawn_in_proportion(counts, weights):
    """A chi-square test, at a level of one in a million."""
    counts, weights = torch.as_tensor(counts).double(), torch.as_tensor(weights).double()
    assert not counts[weights == 0].any()
    counts, weights = counts[weights > 0], weights[weights > 0]
    expected = weights / weights.sum() * counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 1e-6


def seen_in(draw, expected):
    """All that `draw` gives. It is called again while chance has left out some of `expected`."""
    seen = set()
    for _ in range(10):
        seen.update(draw())
        if seen >= expected:
            break
    return seen


def handles(rb, count):
    """Each is a writer of its own."""
    return [pickle.loads(pickle.dumps(rb)) for _ in range(count)]


def played(writer, first, count, length=9):
    """One environment's steps from time `first`, with next observations, and goals to reach."""
    time = torch.arange(first, first + count)
    data = steps(writer * 10**5 + time // length, time % length, length - 1)
    data["next", "observation"] = data["observation"] + 1
    return data.update({"achieved_goal": data["observation"], "desired_goal": -data["observation"]})


def interleave(rb, writers=3, count=40, size=4):
    """Each writer's last episode is still open."""
    others = handles(rb, writers)
    for first in range(0, count, size):
        for writer, handle in enumerate(others):
            handle.extend(played(writer, first, min(size, count - first)))


def before_each_read(patch, module, write):
    """Calls `write` after that module has located some steps, and before it reads them."""

    def write_and_read(*arguments):
        write()
        return read_steps(*arguments)

    patch.setattr(module, "read_steps", write_and_read)


def beside_killed_writers(processes, rb, check):
    """Calls `check` while writers lap the buffer, and are killed at any point."""

    def write(batches):
        for rows in itertools.cycle(batches):
            rb.extend(rows, timeout=DEADLINE)

    def has_written(goal):
        check()
        return rb.write_count > goal

    rb.extend(played(0, 0, 90))
    steady = processes.start(write, played(1, 0, 1800).split(5))
    for writer in range(2, 6):
        victim = processes.start(write, played(writer, 0, 1800).split(writer))
        wait_for(functools.partial(has_written, rb.write_count + 1500))
        victim.kill()
    assert steady.process.is_alive()
    steady.kill()

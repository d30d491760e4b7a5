"""Self-checking steps. "who" is unique to an episode; its trajectory id need not be."""

import torch
from tensordict import TensorDict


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

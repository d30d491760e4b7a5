"""Hindsight experience replay (Andrychowicz et al. 2017) on flipping bits.

Only reaching the goal pays, which random flips almost never do. The buffer relabels most rows with
a state that their own episode reached later. Compare with `--her-ratio 0`.
"""

import argparse
import copy
import multiprocessing as mp
import time

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import HERReplayBuffer

from trl_shared import SharedStorage
from trl_shared.hogwild import SharedParameters

BITS, GAMMA, EPISODES = 12, 0.9, 16


def new_network():
    return nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))


def values(network, state, goal):
    return network(2.0 * torch.cat([state, goal], -1) - 1)


def reward_of(steps):
    return (steps["achieved_goal"] == steps["desired_goal"]).all(-1, keepdim=True).float()


@torch.no_grad()
def play(network, exploration, count):
    """Episodes side by side, in the shape (count, steps)."""
    (state, goal), steps = torch.rand(2, count, BITS) < 0.5, []
    for number in range(BITS):
        best, anything = values(network, state, goal).argmax(1), torch.randint(BITS, [count])
        action = torch.where(torch.rand(count) < exploration, anything, best)
        reached = state ^ nn.functional.one_hot(action, BITS).bool()
        step = TensorDict(state=state, action=action, desired_goal=goal, batch_size=[count])
        step["achieved_goal"] = state = reached
        step["next", "reward"] = reward_of(step)
        step["next", "done"] = torch.full([count, 1], number == BITS - 1)
        steps.append(step)
    return torch.stack(steps, 1)


def act(rb, weights, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network = new_network()
    while True:
        weights.pull(network)
        rb.extend(play(network, 0.2, EPISODES).reshape(-1))
        time.sleep(0.02)  # stands for a slow simulator


def loss_of(network, target, batch):
    goal, reward = batch["desired_goal"], batch["next", "reward"][:, 0]
    with torch.no_grad():
        later = values(target, batch["achieved_goal"], goal).amax(1).clamp(0, 1)
    value = values(network, batch["state"], goal).gather(1, batch["action"][:, None])[:, 0]
    return nn.functional.mse_loss(value, reward + GAMMA * later * (1 - reward))


def success(network):
    return float(play(network, 0, 200)["next", "reward"].amax(1).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=10_000, help="at most")
    parser.add_argument("--her-ratio", type=float, default=0.8)
    options = parser.parse_args()

    torch.set_num_threads(1)
    storage = SharedStorage(100_000)
    rb = HERReplayBuffer(reward_of, her_ratio=options.her_ratio, storage=storage, batch_size=256)
    network = new_network()
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2e-3)
    weights = SharedParameters(network)
    for seed in range(options.actors):
        mp.get_context("fork").Process(target=act, args=(rb, weights, seed), daemon=True).start()

    start = time.monotonic()
    for update in range(1, options.updates + 1):
        optimizer.zero_grad()
        loss_of(network, target, rb.sample(wait=True, timeout=60)).backward()
        optimizer.step()
        if update % 100 == 0:
            target.load_state_dict(network.state_dict())
            weights.publish(network)
            if success(network) > 0.95:
                break
    seconds = time.monotonic() - start
    print(f"Success {success(network):.2f} after {update} updates, {seconds:.0f} s")

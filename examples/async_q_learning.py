"""Asynchronous one-step Q-learning (Mnih et al. 2016, algorithm 1) on CartPole.

The workers share both networks, the optimizer and the step count, and take no lock. They race, so
a seed does not fix the run: seeds 0, 1 and 2 reached the goal in 20,250, 18,598 and 23,999 steps.
"""

import argparse
import copy
import multiprocessing as mp
import random
import statistics
import time

import gymnasium
import numpy as np
import torch
from torch import nn

from trl_shared.hogwild import SharedAdam, SharedCounter

GAMMA = 0.99
STEPS_PER_UPDATE = 32
STEPS_PER_TARGET = 500
EXPLORATION_STEPS = 20_000


def update(online, target, optimizer, rows):
    state, action, reward, next_state, terminated = (
        torch.as_tensor(np.array(column)) for column in zip(*rows, strict=True)
    )
    with torch.no_grad():
        goal = 0.1 * reward + GAMMA * target(next_state).amax(1) * ~terminated
    value = online(state).gather(1, action[:, None])[:, 0]
    optimizer.zero_grad()  # this worker's gradients, and nobody else's
    nn.functional.mse_loss(value, goal).backward()
    optimizer.step()


def work(online, target, optimizer, steps, returns, seed):
    torch.set_num_threads(1)
    env, choice = gymnasium.make("CartPole-v1"), random.Random(seed)
    (state, _), total, rows = env.reset(seed=seed), 0.0, []
    while True:
        step = steps.add()
        if choice.random() < max(0.05, 1 - step / EXPLORATION_STEPS):
            action = choice.randrange(2)
        else:
            action = int(online(torch.from_numpy(state)).argmax())
        next_state, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, action, np.float32(reward), next_state, terminated))
        state, total = next_state, total + reward
        if terminated or truncated:
            returns.put(total)
            (state, _), total = env.reset(), 0.0
        if step % STEPS_PER_TARGET == 0:  # one worker alone gets this number
            target.load_state_dict(online.state_dict())
        if len(rows) == STEPS_PER_UPDATE:
            update(online, target, optimizer, rows)
            rows = []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200_000, help="at most")
    parser.add_argument("--goal", type=float, default=150, help="mean return of 20 episodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    online = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    target = copy.deepcopy(online).share_memory()
    optimizer, steps, returns = SharedAdam(online.parameters(), 1e-3), SharedCounter(), mp.Queue()
    for number in range(options.workers):
        seed = options.seed * options.workers + number
        arguments = online, target, optimizer, steps, returns, seed
        mp.Process(target=work, args=arguments, daemon=True).start()

    start, seen, mean = time.monotonic(), [], 0.0
    while mean < options.goal and steps.value < options.steps:
        seen.append(returns.get(timeout=60))
        mean = statistics.mean(seen[-20:])
        if len(seen) % 100 == 0:
            print(f"{steps.value} steps, mean return {mean:.0f}", flush=True)
    print(f"Mean return {mean:.0f} after {steps.value} steps, {time.monotonic() - start:.0f} s")

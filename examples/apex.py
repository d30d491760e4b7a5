"""Ape-X (Horgan et al. 2018) on CartPole: actors give rows their first priorities.

Rank 0 learns, and serves the buffer and the weights. Every other rank acts.

    torchrun --standalone --nproc-per-node=3 apex.py

On several machines, run this on each instead:

    torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=HOST:29500 apex.py

Seeds 0, 1 and 2 reached the goal in 3,840, 3,456 and 3,456 steps. One rank's death ends its node;
for actors that may die, see numpy_actors.py.
"""

import argparse
import copy
import os
import random

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.distributed import rpc

import trl_shared
from trl_shared.hogwild import SharedParameters

KEYS = "state", "action", "reward", "next_state", "terminated"
GAMMA = 0.99
STEPS_PER_WRITE = 32


def make_network():
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def td_error(network, target, batch):
    with torch.no_grad():
        best = network(batch["next_state"]).argmax(1, keepdim=True)
        later = target(batch["next_state"]).gather(1, best)[:, 0] * ~batch["terminated"]
    value = network(batch["state"]).gather(1, batch["action"][:, None])[:, 0]
    return value - 0.1 * batch["reward"] - GAMMA * later


@torch.no_grad()
def act(rb, weights, epsilon, seed):
    network, env, choice = make_network(), gymnasium.make("CartPole-v1"), random.Random(seed)
    state, _ = env.reset(seed=seed)
    while True:
        weights.pull(network)
        rows = []
        for _ in range(STEPS_PER_WRITE):
            action = int(network(torch.from_numpy(state)).argmax())
            action = choice.randrange(2) if choice.random() < epsilon else action
            next_state, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, np.float32(reward), next_state, terminated))
            state = env.reset()[0] if terminated or truncated else next_state
        columns = map(np.array, zip(*rows, strict=True))
        batch = TensorDict(dict(zip(KEYS, columns, strict=True)), [len(rows)])
        rb.extend(batch.set("td_error", td_error(network, network, batch).abs()))


@torch.no_grad()
def mean_return(network, episodes=5):
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (state, _), ends = env.reset(seed=seed), []
        while not any(ends):
            state, reward, *ends, _ = env.step(int(network(torch.from_numpy(state)).argmax()))
            total += reward
    return total / episodes


def learn(rb, weights, network, updates, goal):
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    for update in range(1, updates + 1):
        batch = rb.sample(wait=True, timeout=120)
        error = td_error(network, target, batch)
        optimizer.zero_grad()
        (batch["priority_weight"] * error.square()).mean().backward()
        optimizer.step()
        rb.update_tensordict_priority(batch.set("td_error", error.detach().abs()))
        if update % 10 == 0:
            weights.publish(network)
        if update % 100 == 0:
            target.load_state_dict(network.state_dict())
            mean = mean_return(network)
            print(f"update {update}: {rb.write_count} steps, mean return {mean:.0f}", flush=True)
            if mean >= goal:
                break
    rb.shutdown()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--updates", type=int, default=20_000, help="at most")
    parser.add_argument("--goal", type=float, default=150, help="mean return of 5 greedy episodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size < 2:
        parser.error("start at least two processes: a learner and an actor")

    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    if rank == 0:
        sampler = trl_shared.SharedPrioritizedSampler(alpha=0.6, beta=0.4, eps=1e-3)
        limit = {"samples_per_insert": 32, "min_size": 1000, "tolerance": 2000}
        rb = trl_shared.SharedReplayBuffer(50_000, batch_size=128, sampler=sampler, **limit)
        weights = SharedParameters(network := make_network())
        with trl_shared.rpc.serve(rb), trl_shared.rpc.serve(weights):
            learn(rb, weights, network, options.updates, options.goal)
            rpc.shutdown()
        return
    rb = trl_shared.rpc.connect(worker="worker0", kind="buffer")
    weights = trl_shared.rpc.connect(worker="worker0", kind="parameters")
    print(f"rank {rank} reaches the buffer by {rb.transport}", flush=True)
    try:  # each actor explores at a rate of its own
        act(rb, weights, 0.4 ** (1 + 3 * (rank - 1) / (size - 1)), options.seed * size + rank)
    except RuntimeError:
        if rb.is_alive:  # otherwise the learner has ended the run
            raise
    rpc.shutdown()


if __name__ == "__main__":
    main()

"""DQN on CartPole across machines. README.md beside this file has the commands.

Rank 0 holds the buffer, rank 1 learns, and every other rank acts.
"""

import argparse
import copy
import os
import random
import statistics

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributed import rpc

import trl_shared

FIELDS = "state", "action", "reward", "next_state", "terminated"
GAMMA = 0.99
BATCH_SIZE = 128
STEPS_PER_WRITE = 32

torch.set_num_threads(1)
network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
returns = []  # on the learner: of every actor's episodes


def exchange(new_returns):
    """Runs on the learner, as an ordinary RPC beside the buffer's."""
    returns.extend(new_returns)
    return {name: value.clone() for name, value in network.state_dict().items()}


def hold_buffer():
    # Each step is replayed 32 times, however many actors there are and however fast they run.
    rb = trl_shared.SharedReplayBuffer(
        50_000, fields=FIELDS, samples_per_insert=32, min_size=1000, tolerance=2000
    )
    with trl_shared.rpc.serve(rb) as server:
        server.wait()


def act(rb, seed, actors):
    env, choice = gymnasium.make("CartPole-v1"), random.Random(seed)
    state, _ = env.reset(seed=seed)
    steps, total = 0, 0.0
    while True:
        rows, finished = [], []
        for _ in range(STEPS_PER_WRITE):
            steps += 1
            if choice.random() < max(0.02, 1 - steps * actors / 8000):
                action = choice.randrange(2)
            else:
                action = int(network(torch.from_numpy(state)).argmax())
            next_state, reward, terminated, truncated, _ = env.step(action)
            rows.append((state, action, np.float32(reward), next_state, terminated))
            state, total = next_state, total + reward
            if terminated or truncated:
                finished.append(total)
                (state, _), total = env.reset(), 0.0
        rb.extend(rows)
        network.load_state_dict(rpc.rpc_sync("worker1", exchange, (finished,)))


def learn(rb, updates, goal):
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    for update in range(1, updates + 1):
        batch = rb.sample(wait=True, timeout=120)
        with torch.no_grad():
            best = network(batch["next_state"]).argmax(1, keepdim=True)
            later = target(batch["next_state"]).gather(1, best)[:, 0] * ~batch["terminated"]
        value = network(batch["state"]).gather(1, batch["action"][:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(value, 0.1 * batch["reward"] + GAMMA * later)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 100 == 0:
            target.load_state_dict(network.state_dict())
            mean = statistics.mean(returns[-20:])
            print(f"update {update}: {rb.write_count} steps, mean return {mean:.0f}", flush=True)
            if mean >= goal:
                break
    rb.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20_000, help="at most")
    parser.add_argument("--goal", type=float, default=150, help="mean return of 20 episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", default="auto", choices=["auto", "network"])
    options = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size < 3:
        parser.error("start at least three processes: a buffer, a learner and an actor")

    torch.manual_seed(options.seed)
    for layer in network[::2]:
        layer.reset_parameters()
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    if rank == 0:
        hold_buffer()
    else:
        rb = trl_shared.rpc.connect(
            worker="worker0", transport=options.transport, batch_size=BATCH_SIZE
        )
        print(f"rank {rank} reaches the buffer by {rb.transport}", flush=True)
        if rank == 1:
            learn(rb, options.updates, options.goal)
        else:
            try:
                act(rb, options.seed * size + rank, size - 2)
            except RuntimeError:
                if rb.is_alive:  # otherwise the learner has ended the run
                    raise
    rpc.shutdown()


if __name__ == "__main__":
    main()

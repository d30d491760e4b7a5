"""DQN on Breakout. Several actors fill a buffer of a million steps, and this process learns.

The stacks of frames would take 56 GB as they are written. Stored once and compressed, they take
less than 1. It needs ale-py and opencv-python-headless.
"""

import argparse
import copy
import multiprocessing as mp
import random
import time

import ale_py
import gymnasium
import torch
from gymnasium import wrappers
from torch import nn

from trl_shared import SharedReplayBuffer
from trl_shared.hogwild import SharedParameters

ACTIONS, DISCOUNT = 4, 0.99
STEPS_PER_WRITE = 32
UPDATES_PER_VERSION, UPDATES_PER_TARGET = 50, 2000


def make_network():
    return nn.Sequential(
        *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, ACTIONS)),
    )


def make_env():
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


def act(rb, weights, number, actors, steps):
    """Each actor explores at a rate of its own, as in Ape-X."""
    torch.set_num_threads(1)
    env, network, rows = make_env(), make_network(), []
    epsilon = 0.8 ** (1 + 10 * number / actors)
    pixels, score = env.reset(seed=number)[0], 0.0
    for step in range(1, steps + 1):
        if random.random() < epsilon:
            action = random.randrange(ACTIONS)
        else:
            with torch.no_grad():
                action = network(torch.as_tensor(pixels)[None] / 255).argmax().item()
        after, reward, terminated, truncated, _ = env.step(action)
        score += reward
        done = terminated or truncated
        outcome = {"reward": reward, "terminated": terminated, "done": done, "score": score}
        rows.append({"pixels": pixels, "action": action, "next": {"pixels": after, **outcome}})
        pixels, score = (env.reset()[0], 0.0) if done else (after, score)
        if len(rows) == STEPS_PER_WRITE or step == steps:
            rb.extend(rows)
            rows.clear()
            weights.pull(network)


def loss_of(batch, network, target):
    after = batch["next"]
    with torch.no_grad():
        best = target(after["pixels"] / 255).amax(1)
        goal = after["reward"].sign() + DISCOUNT * best * ~after["terminated"]
    values = network(batch["pixels"] / 255).gather(1, batch["action"][:, None])[:, 0]
    return nn.functional.smooth_l1_loss(values, goal)


def report(rb, updates, loss):
    size = len(rb)
    recent = slice(max(0, size - 20_000), size)
    scores = rb["next", "score"][recent][rb["next", "done"][recent]]
    print(
        f"{size:9,} steps in {rb.stats()['memory_bytes'] / 1e6:4.0f} MB, {updates:7,} updates, "
        f"loss {loss:.4f}, mean score {scores.mean():.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--actors", type=int, default=4)
    options = parser.parse_args()

    torch.set_num_threads(1)
    network = make_network()
    target, weights = copy.deepcopy(network), SharedParameters(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, eps=1.5e-4)
    rb = SharedReplayBuffer(
        options.steps,
        dedup={"pixels": -3},
        compress=["pixels"],
        min_size=options.steps // 50,
        batch_size=32,
    )
    share = -(-options.steps // options.actors)
    actors = [
        mp.Process(target=act, args=(rb, weights, number, options.actors, share), daemon=True)
        for number in range(options.actors)
    ]
    for actor in actors:
        actor.start()

    updates, next_report, is_running = 0, 0.0, True
    while is_running:
        is_running = any(actor.is_alive() for actor in actors)
        loss = loss_of(rb.sample(wait=True, timeout=600), network, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        updates += 1
        if updates % UPDATES_PER_VERSION == 0:
            weights.publish(network)
        if updates % UPDATES_PER_TARGET == 0:
            target.load_state_dict(network.state_dict())
        if time.monotonic() > next_report or not is_running:
            report(rb, updates, loss.item())
            next_report = time.monotonic() + 30


if __name__ == "__main__":
    main()

"""DQN on CartPole, with a torch learner and actors that have only NumPy.

On one machine:   python numpy_actors.py
On several, with the same TRL_SHARED_TOKEN on each:
    learner       python numpy_actors.py --address 10.0.0.1:29500 --actors 0
    each actor    python numpy_actors.py --address 10.0.0.1:29500 --act

An actor keeps nothing that matters, so one that is killed is simply started again.
"""

import argparse
import copy
import os
import subprocess
import sys
import time

import gymnasium
import numpy as np

import trl_shared
import trl_shared.numpy as shared

TASK, GAMMA, STEPS = "CartPole-v1", 0.99, 3


def best_actions(weights, observations):
    hidden = np.maximum(observations @ weights["0.weight"].T + weights["0.bias"], 0)
    hidden = np.maximum(hidden @ weights["2.weight"].T + weights["2.bias"], 0)
    return (hidden @ weights["4.weight"].T + weights["4.bias"]).argmax(-1)


def act(address):
    policy, random = shared.connect(address, kind="parameters"), np.random.default_rng()
    with shared.connect(address, pipeline=True) as rb:
        envs = trl_shared.gym.Record(gymnasium.make_vec(TASK, 8), rb)
        observations, _ = envs.reset()
        while True:
            version, weights = policy.pull()
            explores = random.random(8) < max(0.05, 1 - version / 50)
            actions = np.where(
                explores, envs.action_space.sample(), best_actions(weights, observations)
            )
            try:
                observations, *_ = envs.step(actions)
            except RuntimeError as error:  # the learner has shut the buffer down
                sys.exit(0 if "shut down" in str(error) else error)


def mean_return(weights):
    envs, returns, is_playing = gymnasium.make_vec(TASK, 20), np.zeros(20), np.ones(20, bool)
    observations, _ = envs.reset()
    while is_playing.any():
        observations, rewards, ended, cut, _ = envs.step(best_actions(weights, observations))
        returns += rewards * is_playing
        is_playing &= ~(ended | cut)
    return returns.mean()


def start_actor(address):
    command = [sys.executable, __file__, "--act", "--address", address]
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})


def learn(address, actor_count, updates):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network = nn.Sequential(*layers)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    limit = {"samples_per_insert": 16, "min_size": 1000, "tolerance": 8000}
    unit = trl_shared.NStep(STEPS, GAMMA, done_keys=())  # so the flags are those of the last step
    rb = trl_shared.SharedReplayBuffer(100_000, batch_size=128, sample_unit=unit, **limit)
    policy = trl_shared.hogwild.SharedParameters(network)

    with trl_shared.rpc.serve(rb, address) as server, trl_shared.rpc.serve(policy, server.address):
        actors, start = [start_actor(server.address) for _ in range(actor_count)], time.monotonic()
        for update in range(1, updates + 1):
            batch = rb.sample(wait=True, timeout=600)
            with torch.no_grad():
                later = target(batch["next", "observation"]).amax(1) * batch["gamma"]
                goal = batch["next", "reward"][:, 0] + later * ~batch["next", "terminated"][:, 0]
            value = network(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(value, goal).backward()
            optimizer.step()
            if update % 20 == 0:
                policy.publish(network)
                actors = [a if a.poll() is None else start_actor(server.address) for a in actors]
            if update % 100 == 0 or update == updates:
                target.load_state_dict(network.state_dict())
                score = mean_return({k: v.numpy() for k, v in network.state_dict().items()})
                if score > 400:
                    break
        rb.shutdown()
        for actor in actors:
            actor.wait()
    print(f"Return {score:.0f} after {update} updates, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--address", default="127.0.0.1:0", help="the learner's")
    parser.add_argument("--act", action="store_true", help="be an actor, and not the learner")
    parser.add_argument("--actors", type=int, default=2, help="for the learner to start here")
    parser.add_argument("--updates", type=int, default=30_000, help="at most")
    options = parser.parse_args()
    if options.act:
        act(options.address)
    else:
        learn(options.address, options.actors, options.updates)

"""Stable-Baselines3's SAC learns from its own steps, and from those of two exploring actors."""

import argparse
import multiprocessing as mp
import os

import gymnasium
from stable_baselines3 import SAC

import trl_shared

TASK = "Pendulum-v1"


def explore(name, steps):
    with (
        trl_shared.numpy.attach(name) as rb,
        trl_shared.gym.Record(gymnasium.make(TASK), rb) as env,
    ):
        env.reset()
        for _ in range(steps):
            *_, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="of the model, and of each actor")
    steps = parser.parse_args().steps

    name = f"sac-{os.getpid()}"
    model = SAC(
        "MlpPolicy",
        TASK,
        buffer_size=100_000,
        replay_buffer_class=trl_shared.sb3.ReplayBuffer,
        replay_buffer_kwargs={"name": name, "n_steps": 3, "gamma": 0.99},
    )
    try:
        actors = [mp.Process(target=explore, args=(name, steps)) for _ in range(2)]
        for actor in actors:
            actor.start()
        model.learn(steps)
        for actor in actors:
            actor.join()
        print(f"{model.replay_buffer.size()} steps in the buffer, {steps} of them the model's")
    finally:
        trl_shared.unlink(name)

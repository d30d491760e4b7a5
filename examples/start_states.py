"""Gymnasium environments in many processes draw their start states from one dataset."""

import argparse
import multiprocessing as mp
import os

import gymnasium
import numpy as np

from trl_shared import SharedDataset

NAME = "cartpole-starts"


def load():
    """Stands for reading a large file. However many workers ask, it runs once."""
    print(f"process {os.getpid()} loads the states", flush=True)
    return {"state": np.random.default_rng(0).uniform(-0.1, 0.1, (1_000_000, 4))}


class FromStartStates(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.starts = SharedDataset.create(load, name=NAME)

    def reset(self, *, seed=None, options=None):
        _, info = super().reset(seed=seed, options=options)
        state = self.starts[self.np_random.integers(len(self.starts))]["state"].numpy()
        self.unwrapped.state = state
        return state.astype(np.float32), info


def first_position(seed):
    return float(FromStartStates().reset(seed=seed)[0][0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--ray", action="store_true", help="rather than multiprocessing")
    options = parser.parse_args()

    seeds = range(options.workers)
    if options.ray:
        import ray

        ray.init(include_dashboard=False)
        positions = ray.get([ray.remote(first_position).remote(seed) for seed in seeds])
    else:
        with mp.get_context("fork").Pool(options.workers) as pool:
            positions = pool.map(first_position, seeds)
    print(f"{len(set(positions))} different starts")
    SharedDataset.open(NAME).unlink()

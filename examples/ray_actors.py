"""Ray actors push lists of tuples into a buffer that is an ordinary argument."""

import argparse

import numpy as np
import ray

from trl_shared import SharedReplayBuffer

FIELDS = "state", "action", "reward", "next_state", "done"


@ray.remote(num_cpus=0, max_restarts=-1)
class Actor:
    def __init__(self, rb, seed):
        self.rb, self.random = rb, np.random.default_rng(seed)

    def step(self):
        state, next_state = self.random.random((2, 200))
        return state, self.random.integers(2, size=38), np.float64(1), next_state, False

    def play(self, episodes):
        for _ in range(episodes):
            self.rb.extend([self.step() for _ in range(40)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=10)
    options = parser.parse_args()

    ray.init(include_dashboard=False)
    rb = SharedReplayBuffer(100_000, fields=FIELDS, batch_size=256)
    actors = [Actor.remote(rb, seed) for seed in range(options.actors)]
    playing, samples = [actor.play.remote(250) for actor in actors], 0
    while playing:
        batch = rb.sample(wait=True, timeout=120)
        samples += 1
        finished, playing = ray.wait(playing, timeout=0)
        ray.get(finished)
    print(f"{rb.write_count} rows written, {samples} batches of {len(batch)} sampled")

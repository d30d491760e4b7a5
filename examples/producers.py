"""Three processes write while this one samples. One of them is killed, and the rest go on."""

import multiprocessing as mp
import time

import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from trl_shared import SharedStorage


def produce(rb, number):
    while True:
        rows = TensorDict(state=torch.randn(40, 17), producer=[number] * 40, batch_size=[40])
        try:
            rb.extend(rows)
        except RuntimeError:
            if rb.is_alive:
                raise
            return  # the sampler has ended the run


def sample_until(rb, expected):
    """Samples until 100 batches have rows of just these producers, or for a minute at most."""
    seen, deadline = [], time.monotonic() + 60
    while seen != expected and time.monotonic() < deadline:
        batches = [rb.sample(wait=True, timeout=60) for _ in range(100)]
        seen = torch.cat(batches)["producer"].unique().tolist()
    print(f"Sampling the rows of producers {seen}")


if __name__ == "__main__":
    rb = TensorDictReplayBuffer(storage=SharedStorage(100_000), batch_size=256)
    producers = [mp.Process(target=produce, args=(rb, number), daemon=True) for number in range(3)]
    for process in producers:
        process.start()

    sample_until(rb, [0, 1, 2])
    producers[0].kill()
    sample_until(rb, [1, 2])  # they overwrite its rows

    rb.shutdown()
    for process in producers:
        process.join()

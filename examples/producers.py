"""Three processes write while this one samples. One of them is killed, and the rest go on."""

import multiprocessing as mp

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


def producers_among(rb, batches):
    samples = [rb.sample(wait=True, timeout=60) for _ in range(batches)]
    return torch.cat(samples)["producer"].unique().tolist()


if __name__ == "__main__":
    rb = TensorDictReplayBuffer(storage=SharedStorage(100_000), batch_size=256)
    producers = [mp.Process(target=produce, args=(rb, number), daemon=True) for number in range(3)]
    for process in producers:
        process.start()

    while (seen := producers_among(rb, 100)) != [0, 1, 2]:
        pass
    print(f"Sampling the rows of producers {seen}")

    producers[0].kill()
    while (seen := producers_among(rb, 100)) != [1, 2]:  # until its rows are overwritten
        pass
    print(f"Sampling the rows of producers {seen}")

    rb.shutdown()
    for process in producers:
        process.join()

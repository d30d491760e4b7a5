"""What the stored pickles hold. Run this with a release, to store its pickles and their buffers:
`python -m tests.checkpoint.pickles NAME`."""

import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from torchrl.data import ReplayBuffer, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.data.replay_buffers import RateLimitedReplayBuffer

from tests.checkpoint.fixtures import FOLDER, anonymous
from tests.replay.rows import batch
from trl_shared import SharedDataset, SharedReplayBuffer, SharedSliceSampler, SharedStorage, rpc
from trl_shared.hogwild import SharedCounter, SharedParameters


class UsersBuffer(TensorDictReplayBuffer):
    pass


def filled(rb):
    rb.extend(batch(range(4)))
    return rb


def local_handles():
    from tests.checkpoint.pickles import UsersBuffer  # not as a class of __main__

    def drop_in(cls, **options):
        return filled(cls(storage=SharedStorage(8), batch_size=2, **options))

    slices = SharedSliceSampler(slice_len=2)
    buffers = {
        "plain": drop_in(ReplayBuffer),
        "drop-in": drop_in(TensorDictReplayBuffer, generator=torch.Generator().manual_seed(1)),
        "prioritized": drop_in(TensorDictPrioritizedReplayBuffer, alpha=1, beta=1),
        "rate-limited": drop_in(RateLimitedReplayBuffer, samples_per_insert=2),
        "subclass": drop_in(UsersBuffer),
        "slices": filled(SharedReplayBuffer(8, batch_size=2, sampler=slices)),
    }
    (fields := SharedReplayBuffer(8, fields=("state", "reward"))).add((1, 2.0))
    (counter := SharedCounter()).add(3)
    return {
        "buffers": buffers,
        "class": type(buffers["subclass"]),
        "fields": fields,
        "storage": drop_in(ReplayBuffer).storage,
        "batches": drop_in(TensorDictReplayBuffer).as_dataset(num_batches=3),
        "dataset": SharedDataset.create(batch(range(3))),
        "counter": counter,
        "parameters": SharedParameters(torch.nn.Linear(2, 1)),
    }


def remote_handles():
    served = [filled(SharedReplayBuffer(8, batch_size=2)) for _ in range(2)]
    addresses = [rpc.serve(rb, 0, token="the tests' token").address for rb in served]
    options = {"token": "the tests' token", "batch_size": 2}
    return {
        "served": served[0],
        "same host": rpc.connect(addresses[0], **options),
        "connected": rpc.connect(addresses[0], transport="network", **options),
        "shards": rpc.connect(addresses, transport="network", **options),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["TRL_SHARED_DIR"] = folder
        handles = local_handles(), remote_handles()
        Path(folder, "handles.pickle").write_bytes(pickle.dumps(handles))
        with tarfile.open(FOLDER / f"pickles-{sys.argv[1]}.tar.gz", "x:gz") as archive:
            archive.add(folder, ".", filter=anonymous)

"""What the stored fixtures hold. `python -m tests.checkpoint.fixtures N` writes those of today's
formats as number N. Never write one again that a release has made."""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from tensordict import NonTensorStack, lazy_stack

from tests.replay.chats import rollout
from tests.replay.frames import steps
from tests.replay.rows import batch
from trl_shared import SharedDataset, SharedPrioritizedSampler, SharedReplayBuffer

FOLDER = Path(__file__).with_name("stored")


def example(**options):
    limit = {"samples_per_insert": 2, "min_size": 2}
    sampler = SharedPrioritizedSampler(1, 1, 0)
    rb = SharedReplayBuffer(
        4, compress=["observation"], heap_size=4096, sampler=sampler, **limit, **options
    )
    rb.extend(batch(range(6)).set("text", NonTensorStack(*"abcdef")))
    rb.update_priority(torch.arange(4), torch.tensor([1.0, 2, 4, 8]))
    rb.sample(3)
    return rb


def with_late_columns(**options):
    rb = SharedReplayBuffer(4, optional=["lives"], dtypes={"info": object}, **options)
    rb.add({"reward": 2, "lives": 3})
    rb.add({"reward": 0.5, "loc": torch.ones(2), "info": {7: (b"x", torch.ones(1))}})
    return rb


FRAME_SETTINGS = {"dedup": {"pixels": -3, "camera": -1}, "compress": ["pixels"]}


def frame_rows():
    rows = steps(0, 6)
    rows["camera"] = rows["pixels"].movedim(1, -1).contiguous()
    return rows.set("text", NonTensorStack(*"abcdef"))


def with_frames(**options):
    rb = SharedReplayBuffer(6, **FRAME_SETTINGS, **options)
    rb.extend(frame_rows())
    return rb


def ragged_rows():
    return lazy_stack([rollout(number) for number in range(4)])


def with_ragged_rows(**options):
    """A queue that has given out two of its rows once."""
    rb = SharedReplayBuffer(4, ragged=True, consume_after_n_samples=2, **options)
    rb.extend(ragged_rows())
    rb.sample(2)
    return rb


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with example(path=f"{folder}/buffer") as rb:
            rb.dumps(f"{folder}/checkpoint")
            torch.save(rb.state_dict(), f"{folder}/state.pt")
        torch.save(example(), f"{folder}/buffer.pt")
        with with_late_columns(path=f"{folder}/late-buffer") as rb:
            rb.dumps(f"{folder}/late-checkpoint")
        SharedDataset.create(batch(range(3)), path=f"{folder}/dataset")
        with with_frames(path=f"{folder}/frames-buffer") as rb:
            rb.dumps(f"{folder}/frames-checkpoint")
        SharedDataset.create(frame_rows(), path=f"{folder}/frames-dataset", **FRAME_SETTINGS)
        with with_ragged_rows(path=f"{folder}/ragged-buffer") as rb:
            rb.dumps(f"{folder}/ragged-checkpoint")
        SharedDataset.create(ragged_rows(), path=f"{folder}/ragged-dataset", ragged=True)
        with tarfile.open(FOLDER / f"{sys.argv[1]}.tar.gz", "x:gz") as archive:
            archive.add(folder, ".", filter=anonymous)

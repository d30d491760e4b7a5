"""Two ways to feed a learner from a buffer that an actor has yet to fill."""

import multiprocessing as mp
import time

import torch
from torch.utils.data import DataLoader
from torchrl.data import tensordict_collate

from trl_shared import SharedReplayBuffer


def act(rb):
    for step in range(100):
        pixels = torch.randint(256, (10, 3, 64, 64), dtype=torch.uint8)
        rb.extend({"pixels": pixels, "step": torch.full([10], step)})
        time.sleep(0.01)


def augment(batch):
    """Stands for a transform that is heavy enough to be worth a process."""
    pixels = batch["pixels"] / 255
    return batch.set("pixels", pixels + 0.01 * torch.randn_like(pixels))


if __name__ == "__main__":
    rb = SharedReplayBuffer(500, batch_size=32, transform=augment)
    actor = mp.Process(target=act, args=(rb,))
    actor.start()

    loader = DataLoader(
        rb.as_dataset(num_batches=50),
        batch_size=None,
        num_workers=2,
        persistent_workers=True,
        collate_fn=tensordict_collate,
    )
    for epoch in range(3):
        newest = max(int(batch["step"].max()) for batch in loader)
        print(f"epoch {epoch}: the workers saw up to step {newest}")

    actor.join()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    newest = max(int(batch["step"].max()) for batch in rb.batches(device=device, num_batches=50))
    print(f"batches on {device}: up to step {newest}")

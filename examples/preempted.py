"""A job that saves on SIGTERM. Run the same command again, on any machine, and it goes on."""

import argparse
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import trl_shared

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the checkpoints; its name is the job's")
parser.add_argument("--updates", type=int, default=20_000)
options = parser.parse_args()
folder, name = options.folder, options.folder.resolve().name

signals = []  # the loop stops between two updates, where the learner's state is whole
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

rb = trl_shared.SharedReplayBuffer(100_000, name=name, resume_from=folder, batch_size=64)
model, update = nn.Linear(4, 1), 0
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
if (folder / "learner.pt").exists():
    weights, moments, update = torch.load(folder / "learner.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
print(f"Starting at update {update} with {len(rb)} rows", flush=True)


def save():
    rb.dumps(folder)
    torch.save((model.state_dict(), optimizer.state_dict(), update), folder / "learner.new")
    (folder / "learner.new").replace(folder / "learner.pt")


while update < options.updates and not signals:
    state = torch.randn(4)  # stands for the actors, which may go on writing during a save
    rb.add({"state": state, "reward": state.sum(0, keepdim=True)})
    batch = rb.sample()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch["state"]), batch["reward"]).backward()
    optimizer.step()
    update += 1
    if update % 5000 == 0:  # SIGKILL gives no warning
        save()

save()
trl_shared.unlink(name)  # the rows are on the disk, so free their memory
print(f"Saved at update {update} with {len(rb)} rows")
sys.exit(128 + signal.SIGTERM if signals else 0)

"""Recurrent Q-learning with stored state and burn-in (R2D2), on a task that needs memory.

An episode shows a cue in its first step, and pays for repeating it in its last. Actors store the
network's state with each step. The learner starts from the stored state, runs a few steps without
learning, as that state came from older weights, and learns on the steps after them.
"""

import argparse
import multiprocessing as mp
import random
import time

import torch
from torch import nn
from torchrl.data.replay_buffers import Sequence

from trl_shared import SharedReplayBuffer
from trl_shared.hogwild import SharedParameters

STEPS, WIDTH, GAMMA = 8, 32, 0.95
BURN_IN, LENGTH, SEQUENCES = 2, STEPS, 32


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.values = nn.GRUCell(2, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, observation, state):
        state = self.memory(observation, state)
        return self.values(state), state


@torch.no_grad()
def play(network, exploration):
    """Yields the steps of one episode. An observation is the cue, and whether to answer now."""
    cue, state = random.randrange(2), torch.zeros(WIDTH)
    for step in range(STEPS):
        done = step == STEPS - 1
        observation = torch.tensor([(2.0 * cue - 1) * (step == 0), done])
        values, next_state = network(observation, state)
        action = random.randrange(2) if random.random() < exploration else int(values.argmax())
        after = {"reward": float(done and action == cue), "done": done}
        yield {"observation": observation, "state": state, "action": action, "next": after}
        state = next_state


def act(rb, weights):
    torch.set_num_threads(1)
    network = Network()
    while rb.is_alive:
        weights.pull(network)
        rb.extend(list(play(network, exploration=0.3)))


def loss_of(network, batch):
    """`batch` has the shape (sequences, steps). Steps outside the episode are not valid."""
    state, values = batch["state"][:, 0], []
    for number, step in enumerate(batch.unbind(1)):
        with torch.set_grad_enabled(number >= BURN_IN):
            value, next_state = network(step["observation"], state)
            state = torch.where(step["validity_mask"][:, None], next_state, state)
        values.append(value)
    values, steps = torch.stack(values, 1), batch[:, :-1]
    later = values[:, 1:].detach().amax(2) * ~steps["next", "done"]
    errors = values[:, :-1].gather(2, steps["action"][..., None])[..., 0]
    errors = errors - (steps["next", "reward"] + GAMMA * later)
    return errors[steps["learning_mask"] & steps["validity_mask"]].square().mean()


def success(network):
    return sum(step["next"]["reward"] for _ in range(50) for step in play(network, 0)) / 50


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=3000, help="at most")
    options = parser.parse_args()

    torch.set_num_threads(1)
    unit = Sequence(LENGTH, burn_in=BURN_IN, bootstrap=1)
    # The limit keeps the actors from taking the learner's cores.
    limit = {"samples_per_insert": 40, "min_size": 200, "tolerance": 2000}
    rb = SharedReplayBuffer(5000, sample_unit=unit, batch_size=SEQUENCES, **limit)
    network = Network()
    weights, optimizer = SharedParameters(network), torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(options.actors):
        mp.get_context("fork").Process(target=act, args=(rb, weights), daemon=True).start()

    start = time.monotonic()
    for update in range(1, options.updates + 1):
        optimizer.zero_grad()
        loss_of(network, rb.sample(wait=True, timeout=60).view(SEQUENCES, -1)).backward()
        optimizer.step()
        weights.publish(network)
        if update % 50 == 0 and success(network) == 1:
            break
    seconds = time.monotonic() - start
    print(f"Success {success(network):.2f} after {update} updates, {seconds:.0f} s")

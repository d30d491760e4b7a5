"""Asynchronous GRPO (Shao et al. 2024): a tiny language model learns to reverse digits.

Generators write groups of answers of any length, with the version of the weights that made them.
The learner draws rows that are fresh enough, up to a budget of tokens, for TorchRL's `GRPOLoss`.
One generator is killed on the way.
"""

import argparse
import multiprocessing as mp
import time

import torch
from torch import nn
from torchrl.data.replay_buffers import StalenessAwareSampler
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives.llm import GRPOLoss

from trl_shared import SharedReplayBuffer
from trl_shared.hogwild import SharedParameters

DIGITS, LONGEST = 5, 3
EQUALS, END, PAD = DIGITS, DIGITS + 1, DIGITS + 2
PROMPTS, GROUP = 8, 8


class LanguageModel(nn.Module):
    """It sees a window of the last tokens, so padding on the left changes nothing."""

    def __init__(self, window=2 * LONGEST + 1):
        super().__init__()
        self.window = window
        self.layers = nn.Sequential(
            nn.Embedding(PAD + 1, 16),
            nn.Flatten(-2),
            nn.Linear(16 * window, 256),
            nn.ReLU(),
            nn.Linear(256, PAD),
        )

    def forward(self, tokens):
        """The logits of each token, from those before it."""
        before = nn.functional.pad(tokens, (self.window, -1), value=PAD)
        return self.layers(before.unfold(1, self.window, 1))

    def get_dist(self, batch, logits_key):
        tokens, mask = batch["tokens", "full"], batch["masks", "all_assistant_mask"]
        return LLMMaskedCategorical(self(tokens), mask)


@torch.no_grad()
def answer(model, length):
    """Groups of answers to prompts of one length, and the share of each that is right."""
    digits = torch.randint(DIGITS, (PROMPTS, length)).repeat_interleave(GROUP, 0)
    tokens = nn.functional.pad(digits, (0, 1), value=EQUALS)
    log_probs = torch.zeros(tokens.shape)
    for _ in range(length + 1):
        tokens = nn.functional.pad(tokens, (0, 1))
        choices = torch.distributions.Categorical(logits=model(tokens)[:, -1])
        tokens[:, -1] = choices.sample()
        log_probs = torch.cat([log_probs, choices.log_prob(tokens[:, -1])[:, None]], 1)
    is_end = tokens[:, length + 1 :] == END
    is_said = is_end.cumsum(1) == is_end
    is_right = tokens[:, length + 1 :] == nn.functional.pad(digits.flip(1), (0, 1), value=END)
    return tokens, log_probs, length + 1 + is_said.sum(1), (is_right & is_said).float().mean(1)


def generate(rb, weights, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = LanguageModel()
    while True:
        version = weights.pull(model)
        length = int(torch.randint(1, LONGEST + 1, ()))
        tokens, log_probs, ends, rewards = answer(model, length)
        groups = rewards.view(PROMPTS, GROUP)
        advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-3)
        ends = ends.tolist()
        rb.extend(
            {
                ("tokens", "full"): [row[:end] for row, end in zip(tokens, ends, strict=True)],
                ("log_probs", "full"): [r[:end] for r, end in zip(log_probs, ends, strict=True)],
                ("masks", "all_assistant_mask"): [torch.arange(end) > length for end in ends],
                "advantage": advantages.view(-1, 1, 1),
                "reward": rewards,
                "policy_version": torch.full([len(ends)], version),
            }
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=5000, help="at most")
    parser.add_argument("--max-staleness", type=int, default=4)
    options = parser.parse_args()

    torch.set_num_threads(1)
    rb = SharedReplayBuffer(
        4096,
        ragged=["tokens", "log_probs", "masks"],
        ragged_as="padded",
        padding_side="left",
        padding_value={"tokens": PAD},
        sampler=StalenessAwareSampler(options.max_staleness),
    )
    model = LanguageModel()
    loss, optimizer = GRPOLoss(model), torch.optim.Adam(model.parameters(), 2e-3)
    weights, context = SharedParameters(model), mp.get_context("fork")
    generators = [
        context.Process(target=generate, args=(rb, weights, seed), daemon=True) for seed in (1, 2)
    ]
    for generator in generators:
        generator.start()

    start, rewards = time.monotonic(), []
    for update in range(1, options.updates + 1):
        batch = rb.sample(max_tokens=1024, length_key=("tokens", "full"), wait=True, timeout=60)
        terms = loss(batch)
        optimizer.zero_grad()
        (terms.loss_objective + terms.loss_entropy).backward()
        optimizer.step()
        rb.sampler.consumer_version = weights.publish(model)
        rewards.append(float(batch["reward"].mean()))
        reward = sum(rewards[-50:]) / len(rewards[-50:])
        if update % 20 == 0:
            print(f"Update {update}: reward {reward:.2f}")
        if reward > 0.5 and len(generators) > 1:
            generators.pop().kill()
            print("Killed a generator")
        if reward > 0.9:
            break
    print(f"Reward {reward:.2f} after {update} updates, {time.monotonic() - start:.0f} s")

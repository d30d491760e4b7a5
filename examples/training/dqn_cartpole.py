"""DQN with prioritized replay on CartPole. Two collector processes write; this one learns."""

import argparse
import csv
import statistics
import time

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import MultiAsyncCollector
from torchrl.data import LazyMemmapStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from trl_shared import SharedStorage

STORAGES = {"shared": SharedStorage, "stock": LazyMemmapStorage}
FRAMES_PER_BATCH = 100
UPDATES_PER_BATCH = 25


def make_env():
    return GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(RewardSum())


def train(storage, frames, seed):
    """Yields the seconds, frames and mean return after each batch."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    spec = make_env().action_spec
    network = MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, in_keys=["observation"], spec=spec)
    explore = EGreedyModule(spec, eps_end=0.02, annealing_num_steps=8000)
    loss = DQNLoss(actor, double_dqn=True, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=0.99)
    optimizer, target = torch.optim.Adam(loss.parameters(), 1e-3), SoftUpdate(loss, tau=0.02)

    # sync=False is for the stock storage, whose sampler cannot go to another process.
    rb = TensorDictPrioritizedReplayBuffer(
        storage=storage(2 * frames), alpha=0.6, beta=0.4, batch_size=128, sync=False
    )
    collector = MultiAsyncCollector(
        [make_env, make_env],
        TensorDictSequential(actor, explore),
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=frames,
        replay_buffer=rb,
    )
    collector.set_seed(seed)
    start, seen, returns = time.monotonic(), 0, []
    for _ in collector:
        new = rb[seen : len(rb)]["next"]
        seen += len(new)
        returns += new["episode_reward"][new["done"]].tolist()
        for _ in range(UPDATES_PER_BATCH if seen >= 1000 else 0):
            batch = rb.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            target.step()
            rb.update_tensordict_priority(batch)
        explore.step(FRAMES_PER_BATCH)
        collector.update_policy_weights_()
        if returns:
            yield round(time.monotonic() - start, 2), seen, statistics.mean(returns[-10:])
    collector.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", choices=STORAGES, default="shared")
    parser.add_argument("--frames", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with open(f"dqn_cartpole-{options.storage}-{options.seed}.csv", "w") as file:
        curve = csv.writer(file)
        curve.writerow(["seconds", "frames", "return"])
        for point in train(STORAGES[options.storage], options.frames, options.seed):
            curve.writerow(point)
            print("{:6.1f} s, {:6} frames, mean return {:.0f}".format(*point), flush=True)
    print("The curve is in", file.name)

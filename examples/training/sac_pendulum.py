"""SAC on Pendulum. Two collector processes write; this one learns."""

import argparse
import csv
import statistics
import time

import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import MultiAsyncCollector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, RewardSum
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from trl_shared import SharedStorage

STORAGES = {"shared": SharedStorage, "stock": LazyMemmapStorage}
FRAMES_PER_BATCH = 100
UPDATES_PER_BATCH = 50


def make_env():
    return GymEnv("Pendulum-v1").append_transform(RewardSum())


def make_networks():
    def mlp(inputs, outputs):
        return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.ReLU)

    body = nn.Sequential(mlp(3, 2), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=make_env().action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        default_interaction_type=InteractionType.RANDOM,
    )
    return actor, ValueOperator(mlp(4, 1), in_keys=["observation", "action"])


def train(storage, frames, seed):
    """Yields the seconds, frames and mean return after each batch."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic = make_networks()
    loss = SACLoss(actor, critic, alpha_init=0.2, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    optimizer, target = torch.optim.Adam(loss.parameters(), 3e-3), SoftUpdate(loss, tau=0.02)

    rb = TensorDictReplayBuffer(storage=storage(2 * frames), batch_size=256)
    collector = MultiAsyncCollector(
        [make_env, make_env],
        actor,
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
            losses = loss(rb.sample())
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            target.step()
        collector.update_policy_weights_()
        if returns:
            yield round(time.monotonic() - start, 2), seen, statistics.mean(returns[-5:])
    collector.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", choices=STORAGES, default="shared")
    parser.add_argument("--frames", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with open(f"sac_pendulum-{options.storage}-{options.seed}.csv", "w") as file:
        curve = csv.writer(file)
        curve.writerow(["seconds", "frames", "return"])
        for point in train(STORAGES[options.storage], options.frames, options.seed):
            curve.writerow(point)
            print("{:6.1f} s, {:6} frames, mean return {:.0f}".format(*point), flush=True)
    print("The curve is in", file.name)

"""The scripts to run, each shrunk to a few batches, but past its first update.

`multi_weight_updates`, `ppo_trainer`, `discrete_cql_online` and `mappo_vmas` are left out, as they
fail on the stock storages too.
"""

from tests.upstream.scripts import Script

REQUIRED = (
    "sac-async",
    "ppo-async",
    "discrete_sac",
    "dreamer",
    "dqn_trainer",
    "ray_collector_services",
)

FRAMES = "collector.total_frames=120 collector.frames_per_batch=40"
WARM_UP = f"{FRAMES} collector.init_random_frames=40"
OFF_POLICY = f"{WARM_UP} optim.batch_size=8 optim.utd_ratio=1 logger.backend="
PENDULUM = "env.name=Pendulum-v1 env.library=gymnasium env.max_episode_steps=25"
CONTINUOUS = f"{OFF_POLICY} {PENDULUM} collector.env_per_collector=1"
ON_POLICY = (
    f"{FRAMES} env.env_name=Pendulum-v1 loss.mini_batch_size=20 logger.num_test_episodes=1 "
    "logger.backend="
)
MULTIAGENT = (
    "collector.n_iters=2 collector.frames_per_batch=40 env.max_steps=20 train.num_epochs=2 "
    "train.minibatch_size=20 logger.backend="
)
TRAINER = f"{WARM_UP} replay_buffer.batch_size=8 trainer.optim_steps_per_batch=2"
MULTIAGENT_TRAINER = (
    f"{FRAMES} env.vmas_envs=2 env.max_steps=20 train.minibatch_size=20 "
    "trainer.optim_steps_per_batch=2"
)
# In place of the simulator that `ppo-async` imports, which is made for GPUs.
BATCHED_PENDULUM = """
from functools import partial, partialmethod

import torchrl.envs
from torchrl.envs import GymEnv, ObservationNorm, SerialEnv

# The script leaves out arguments that the installed TorchRL requires.
ObservationNorm.init_stats = partialmethod(ObservationNorm.init_stats, reduce_dim=(0, 1), cat_dim=1)
truncation = partial(torchrl.envs.RandomTruncationTransform, min_horizon=10)
torchrl.envs.RandomTruncationTransform = truncation
ENVS = {"pendulum": lambda num_envs, **_: SerialEnv(num_envs, lambda: GymEnv("Pendulum-v1"))}
"""


def training(name, arguments, **changes):
    return Script(f"sota-implementations/{name}.py", arguments, **changes)


def example(name, **changes):
    return Script(f"examples/{name}.py", **changes)


def tutorial(name, **constants):
    return Script(f"tutorials/sphinx-tutorials/{name}.py", constants=constants)


SCRIPTS = {
    "sac-async": training(
        "sac/sac-async",
        # The script sets a variable that it needs only if it is told to compile.
        f"{PENDULUM} collector.init_random_frames=80 collector.frames_per_batch=40 "
        "collector.env_per_collector=1 collector.device=cpu collector.update_freq=10 "
        "optim.batch_size=8 logger.backend= logger.log_freq=10 compile.compile=True",
        constants={"num_updates": 10, "total_iter": 2},
        replacements={'"cuda:1"': '"cpu"'},
        writers=2,
    ),
    "discrete_sac": training("discrete_sac/discrete_sac", f"{OFF_POLICY} env.library=gymnasium"),
    "dreamer": training(
        "dreamer/dreamer",
        "env.backend=gymnasium env.name=Pendulum-v1 env.horizon=20 env.n_parallel_envs=1 "
        "collector.num_collectors=2 collector.frames_per_batch=20 collector.init_random_frames=60 "
        "collector.compile.enabled=False optimization.compile.enabled=False "
        "optimization.total_optim_steps=3 optimization.autocast=False networks.hidden_dim=16 "
        "networks.rssm_hidden_dim=16 replay_buffer.buffer_size=400 replay_buffer.batch_size=16 "
        "replay_buffer.batch_length=4 replay_buffer.prefetch=2 logger.backend=csv",
        replacements={  # two assertions that there is a GPU
            'assert device.type == "cuda"': "assert True",
            'sampled_tensordict.device.type == "cuda"': "True",
        },
        writers=2,
    ),
    "dqn_trainer": training("dqn_trainer/train", TRAINER),
    "ray_collector_services": example("services/ray_collector_services"),
    "sac": training("sac/sac", CONTINUOUS),
    "td3": training("td3/td3", CONTINUOUS),
    "ddpg": training("ddpg/ddpg", f"{CONTINUOUS} replay_buffer.scratch_dir=scratch"),
    "redq": training(
        "redq/redq",
        f"{WARM_UP} env.name=Pendulum-v1 env.init_env_steps=50 num_workers=1 buffer.batch_size=8 "
        "buffer.size=200 buffer.prefetch=2 optim.steps_per_batch=2 optim.init_random_frames=40 "
        "logger.record_frames=10 logger.backend=",
    ),
    "cql_online": training("cql/cql_online", f"{OFF_POLICY} logger.eval_steps=10"),
    "iql_online": training("iql/iql_online", f"{OFF_POLICY} logger.eval_steps=10"),
    "dqn_cartpole": training(
        "dqn/dqn_cartpole", f"{WARM_UP} buffer.batch_size=8 loss.num_updates=2 logger.backend="
    ),
    "ppo_mujoco": training("ppo/ppo_mujoco", f"{ON_POLICY} loss.ppo_epochs=2"),
    "ppo-async": training(
        "ppo-async/ppo_async_mujoco",
        "env.env_name=pendulum env.num_envs=2 collector.frames_per_batch=40 "
        "collector.total_frames=2000 buffer.size=400 buffer.min_fill=80 loss.mini_batch_size=20 "
        "logger.num_eval_envs=1 logger.backend=",
        beside={"mujoco_torch/zoo.py": BATCHED_PENDULUM},
    ),
    "dreamer_v3": training(
        "dreamer_v3/dreamer_v3",
        f"{FRAMES} env.max_episode_steps=20 replay_buffer.batch_size=2 replay_buffer.seq_len=4 "
        "optimization.updates_per_batch=1 logger.eval_episodes=1 logger.output_plot=",
    ),
    "mappo_ippo": training("multiagent/mappo_ippo", MULTIAGENT),
    "qmix_vdn": training("multiagent/qmix_vdn", MULTIAGENT),
    "ddpg_trainer": training("ddpg_trainer/train", TRAINER),
    "multiagent_trainer": training("multiagent_trainer/train", MULTIAGENT_TRAINER),
    "checkpoint": example("replay-buffers/checkpoint"),
    "filter-imcomplete-trajs": example("replay-buffers/filter-imcomplete-trajs"),
    "recurrent_slice_sampler_pipeline": example("replay-buffers/recurrent_slice_sampler_pipeline"),
    "ray_dqn_trainer": example("distributed/ray_dqn_trainer"),
    "getting-started-3": tutorial("getting-started-3"),
    "rb_tutorial": tutorial("rb_tutorial"),
    "torchrl_demo": tutorial("torchrl_demo"),
    "coding_dqn": tutorial("coding_dqn", total_frames=256, n_optim=2),
    "dqn_with_rnn": tutorial("dqn_with_rnn", utd=2),
    "collector_trajectory_assembly": tutorial("collector_trajectory_assembly"),
    "memory_efficient_rl": tutorial("memory_efficient_rl"),
    "recurrent_sequence_training": tutorial("recurrent_sequence_training"),
}

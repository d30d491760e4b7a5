"""Stable-Baselines3 gets from this buffer what it gets from its own."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import trl_shared
from trl_shared.gym.transitions import mapped
from trl_shared.sb3 import ReplayBuffer

VECTOR, IMAGE = spaces.Box(-9, 9, (3,), np.float64), spaces.Box(0, 255, (4, 16, 16), np.uint8)
STICK = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
ENVS, STEPS = 3, 12
SMALL = {"learning_starts": 20, "batch_size": 8}


def transitions(states, actions):
    """A transition's reward is its number."""
    random, both = np.random.default_rng(0), gymnasium.vector.utils.batch_space
    many_states, many_actions = both(states, ENVS), both(actions, ENVS)
    many_states.seed(0)
    state = many_states.sample()
    for step in range(STEPS):
        following, done = many_states.sample(), random.random(ENVS) < 0.3
        infos = [{"TimeLimit.truncated": bool(end and random.random() < 0.5)} for end in done]
        action = many_actions.sample()
        if isinstance(actions, spaces.Box):
            action = random.uniform(-1, 1, action.shape).astype(action.dtype)
        yield state, following, action, step * ENVS + np.arange(ENVS, dtype=np.float32), done, infos

        def reset(old, new, done=done):
            return np.where(done.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        state = mapped(reset, following, many_states.sample())


def distinct_rows(rb, env):
    """Those of a large sample, in the order of their rewards."""
    found = {}
    for field, values in (sample := rb.sample(1500, env))._asdict().items():
        for key, column in values.items() if isinstance(values, dict) else [(None, values)]:
            found[field, key] = column
    keys = sample.rewards.view(-1).double().round(decimals=3).numpy()
    first = np.unique(keys, return_index=True)[1]
    return {key: None if column is None else column[first] for key, column in found.items()}


def assert_like_stock(stock_class, states, actions, env=None, ours=None, **options):
    arguments = 30, states, actions, "cpu", ENVS
    pair = ReplayBuffer(*arguments, **options, **ours or {}), stock_class(*arguments, **options)
    for step in transitions(states, actions):
        for rb in pair:
            rb.add(*pickle.loads(pickle.dumps(step)))
        assert len({(rb.size(), rb.pos, rb.full) for rb in pair}) == 1
    assert type(pair[0].sample(1)) is type(pair[1].sample(1))
    torch.testing.assert_close(distinct_rows(pair[0], env), distinct_rows(pair[1], env))
    assert np.array_equal(pair[0].dones, pair[1].dones)
    return pair[0]


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(
    ("states", "actions"),
    [
        (VECTOR, STICK),
        (IMAGE, spaces.Discrete(4)),
        (spaces.Discrete(9), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiBinary([2, 2]), spaces.Box(-1, 1, (2, 2), np.float64)),
        (spaces.Dict(image=IMAGE, cell=spaces.Discrete(4)), STICK),
    ],
)
def test_samples_are_the_stock_ones(states, actions, timeouts):
    stock = buffers.DictReplayBuffer if isinstance(states, spaces.Dict) else buffers.ReplayBuffer
    assert_like_stock(stock, states, actions, handle_timeout_termination=timeouts)


def normalizer(states):
    env = gymnasium.make("Pendulum-v1")
    env.observation_space = states
    found = VecNormalize(DummyVecEnv([lambda: env]), clip_reward=4)
    found.ret_rms.var = np.array(100.0)
    for moments in found.obs_rms.values() if isinstance(states, spaces.Dict) else [found.obs_rms]:
        moments.mean += 3
    return found


@pytest.mark.parametrize("states", [VECTOR, spaces.Dict(position=VECTOR)])
def test_normalization(states):
    stock = buffers.DictReplayBuffer if isinstance(states, spaces.Dict) else buffers.ReplayBuffer
    assert_like_stock(stock, states, STICK, normalizer(states))


@pytest.mark.parametrize("is_normalized", [False, True])
def test_returns_over_several_steps(is_normalized):
    env = normalizer(VECTOR) if is_normalized else None
    assert_like_stock(buffers.NStepReplayBuffer, VECTOR, STICK, env, n_steps=3, gamma=0.937)


def test_returns_stop_where_a_new_run_resets_the_environment():
    rb = ReplayBuffer(9, spaces.Discrete(9), spaces.Discrete(1), n_steps=3, gamma=1.0)
    for state in (0, 1, 5, 6):
        rb.add(np.array([state]), np.array([state + 1]), np.zeros(1), [1], [False], [{}])
    sample = rb.sample(99)
    pairs = torch.cat([sample.observations, sample.next_observations], 1).unique(dim=0)
    assert pairs.tolist() == [[0, 2], [1, 2], [5, 7], [6, 7]]


@pytest.mark.parametrize("states", [IMAGE, spaces.Dict(image=IMAGE, position=VECTOR)])
def test_saving_memory_keeps_timeouts_and_final_observations(states):
    stock = buffers.DictReplayBuffer if isinstance(states, spaces.Dict) else buffers.ReplayBuffer
    rb = assert_like_stock(stock, states, STICK, ours={"optimize_memory_usage": True})
    assert rb._rb.stats()["heap_bytes"] < 1.7 * 30 * 4 * 16 * 16


@pytest.mark.parametrize(
    ("algorithm", "policy", "task", "options"),
    [
        (DQN, "MlpPolicy", "CartPole-v1", {"optimize_memory_usage": True}),
        (DQN, "MultiInputPolicy", SimpleMultiObsEnv, {"replay_buffer_kwargs": {"n_steps": 2}}),
        (SAC, "MlpPolicy", "Pendulum-v1", {}),
        (TD3, "MlpPolicy", "Pendulum-v1", {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9}}),
    ],
)
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_algorithms_run_save_and_go_on(algorithm, policy, task, options, tmp_path):
    envs = make_vec_env(task, 2)
    if isinstance(task, str):  # Stable-Baselines3 cannot normalize a dict that has images
        envs = VecNormalize(envs)
    options = SMALL | options | {"replay_buffer_class": ReplayBuffer, "buffer_size": 500}
    (model := algorithm(policy, envs, **options)).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    rows = model.replay_buffer._rb[:]
    del model

    (loaded := algorithm.load(tmp_path / "model", envs)).load_replay_buffer(tmp_path / "rows")
    assert (loaded.replay_buffer._rb[:] == rows).all()
    assert loaded.learn(40).replay_buffer.size() == 40


def test_loading_joins_an_empty_name_and_leaves_a_used_one_alone():
    rb = ReplayBuffer(30, VECTOR, STICK, n_envs=ENVS, name="run")
    rb.add(*(step := next(transitions(VECTOR, STICK))))
    saved = pickle.dumps(rb)
    rb.add(*step)
    with pytest.warns(UserWarning, match="rows of its own"):
        assert (pickle.loads(saved).size(), rb.size()) == (1, 2)
    rb.reset()
    pickle.loads(saved)
    assert len(trl_shared.attach("run")) == ENVS


@pytest.mark.parametrize("actor_is_first", [True, False])
def test_actors_feed_it_with_their_own_actions(processes, actor_is_first):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"name": "run"}}
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=999, **options, **SMALL)

    def act():
        rb = trl_shared.numpy.attach("run")
        with trl_shared.gym.Record(gymnasium.make("Pendulum-v1"), rb) as env:
            env.reset()
            for _ in range(100):
                env.step([1.5])

    steps = [lambda: processes.start(act).result(), lambda: model.learn(25)]
    for step in steps if actor_is_first else reversed(steps):
        step()
    actions = model.replay_buffer.sample(500).actions
    assert (model.replay_buffer.size(), actions.mode(0).values) == (125, 0.75)
    assert actions.abs().max() <= 1


@pytest.mark.slow
def test_sac_learns_pendulum(request):
    """A random policy gets -1,200, and a good one -150."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # its threads would spin, and starve the other tests
    options = {"learning_rate": 3e-3, "gamma": 0.98, "policy_kwargs": {"net_arch": [64, 64]}}
    model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, seed=0, **options)
    assert evaluate_policy(model.learn(5000), model.get_env(), 10)[0] > -400


def write_as_an_actor(state):
    flags = {"terminated": False, "truncated": False, "done": True}
    outcome = {"observation": state, "reward": np.float64(2), **flags}
    row = {"observation": state, "action": 1, "next": outcome, "collector": {"traj_ids": 0}}
    trl_shared.numpy.attach("run").add(row)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_samples_have_the_stock_form_whoever_wrote_first(n_steps):
    rb = ReplayBuffer(9, VECTOR, spaces.Discrete(2), name="run", n_steps=n_steps)
    write_as_an_actor(np.ones((1, 3)))
    rb.add([[1, 2, 3]], [[4, 5, 6]], np.ones(1), [1], [False], [{}])
    sample = rb.sample(4)
    assert [part.shape for part in sample[:5]] == [(4, 3), (4, 1), (4, 3), (4, 1), (4, 1)]
    assert sample.rewards.dtype is torch.float32


def test_images_with_their_channels_last_are_refused():
    rb = ReplayBuffer(9, IMAGE, spaces.Discrete(2), name="run")
    images = np.zeros((1, 16, 16, 4), np.uint8)
    with pytest.raises(ValueError, match="channels"):
        rb.add(images, images, np.ones(1), [1], [False], [{}])
    write_as_an_actor(images[0])
    with pytest.raises(ValueError, match=r"'observation'.*channels"):
        rb.sample(1)


class Counting(ReplayBuffer):
    def reset(self):
        self._resets = 1


def test_subclass_keeps_its_state_and_none_of_it_is_ignored():
    (rb := Counting(9, VECTOR, STICK)).reset()
    assert pickle.loads(pickle.dumps(rb))._resets == 1
    with pytest.raises(TypeError, match="override sample"):
        type("Augmented", (ReplayBuffer,), {"_get_samples": lambda *_: None})(9, VECTOR, STICK)


def test_limit_under_which_the_learner_would_hang_is_refused():
    with pytest.raises(ValueError, match="wait for itself"):
        ReplayBuffer(99, VECTOR, STICK, samples_per_insert=1, tolerance=8)

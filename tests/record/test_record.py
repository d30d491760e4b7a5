"""Every row that `Record` writes is a step that its environment took, and no step is missing."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torchrl.data import SliceSampler

import trl_shared
from tests.processes import output_of
from tests.record.environments import Walk
from trl_shared import NStep, SharedReplayBuffer
from trl_shared.gym import Record, record

MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


class Counted(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def play(envs, steps, mode=None):
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        ended = terminated | truncated
        if mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
        elif mode is None and ended:
            envs.reset()


def assert_replays(rb):
    """Returns how many episodes were terminated, and how many truncated."""
    rows = rb[:]
    for number in rows["collector", "traj_ids"].unique():
        episode, env = rows[rows["collector", "traj_ids"] == number], Walk()
        env.place[1] = episode["observation", "place"][0, 1]
        assert not episode["next", "done"][:-1].any()
        for row in episode.unbind(0):
            assert row["observation", "place"].tolist() == env.place.tolist()
            observation, *outcome, _ = env.step({"stride": int(row["action", "stride"])})
            found = row["next"]
            assert found["observation", "place"].tolist() == observation["place"].tolist()
            assert found["observation", "more", "0"] == observation["more"][0]
            assert [
                found[key].tolist() for key in ("reward", "terminated", "truncated", "done")
            ] == [[value] for value in (*outcome, any(outcome[1:]))]
    return [int(rows["next", key].sum()) for key in ("terminated", "truncated")]


@pytest.mark.parametrize("face", [SharedReplayBuffer, trl_shared.numpy.ReplayBuffer])
def test_one_environment(face):
    with Record(Walk(), rb := face(999, name="run"), batch_size=7) as env:
        assert isinstance(env, gymnasium.Env)
        play(env, 60)
        assert len(rb) == 56
    assert len(rb) == 60
    assert all(assert_replays(trl_shared.attach("run")))


@MODES
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_each_autoreset_mode(vector, count, mode):
    options = {"context": "fork"} if vector is AsyncVectorEnv else {}
    envs = vector([lambda: Counted(Walk())] * count, autoreset_mode=mode, copy=False, **options)
    for other in AutoresetMode:  # they share the class's metadata
        SyncVectorEnv([Walk], autoreset_mode=other)
    with Record(envs, rb := SharedReplayBuffer(999)) as recorded:
        assert isinstance(recorded, gymnasium.vector.VectorEnv)
        play(recorded, 50, mode)
        steps = sum(envs.get_attr("steps"))
    assert len(rb) == steps
    assert all(assert_replays(rb))


@MODES
def test_resets_in_the_middle_of_episodes(mode):
    envs = SyncVectorEnv([Walk] * 2, autoreset_mode=mode)
    with Record(envs, rb := SharedReplayBuffer(99)) as envs:
        for mask in (None, [True, False], [False, True], None):
            envs.reset(options=mask and {"reset_mask": np.array(mask)})
            envs.step({"stride": np.ones(2, int)})
    assert_replays(rb)
    assert (len(rb), len(rb["collector", "traj_ids"].unique())) == (8, 6)


def test_autoreset_wrapper_of_one_environment():
    counted = Counted(Walk())
    with Record(gymnasium.wrappers.Autoreset(counted), rb := SharedReplayBuffer(99)) as env:
        play(env, 40, AutoresetMode.NEXT_STEP)
    assert len(rb) == counted.steps < 40
    assert_replays(rb)


def test_native_vector_environment():
    envs = gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")
    with Record(envs, rb := SharedReplayBuffer(999)) as envs:
        play(envs, 100, AutoresetMode.NEXT_STEP)
    assert rb["next", "terminated"].sum() > 4
    for row in rb[:].unbind(0):
        (env := gymnasium.make("CartPole-v1").unwrapped).state = row["observation"].double().numpy()
        observation, _, terminated, *_ = env.step(int(row["action"]))
        assert np.allclose(observation, row["next", "observation"], atol=1e-5)
        assert terminated == row["next", "terminated"]


@MODES
def test_slices_and_returns_stay_within_episodes(mode):
    rb = SharedReplayBuffer(200, name="run", sampler=SliceSampler(slice_len=3))
    vectors = [SyncVectorEnv([Walk] * 3, autoreset_mode=mode) for _ in range(2)]
    for envs in vectors:
        with Record(envs, rb, batch_size=5) as recorded:
            play(recorded, 40, mode)
    slices = rb.sample(300).view(-1, 3)
    assert (slices["observation"][:, 1:] == slices["next", "observation"][:, :-1]).all()
    found = trl_shared.attach("run", sample_unit=NStep(3, 1.0)).sample(300)
    steps = found["next", "observation", "more", "0"] - found["observation", "more", "0"]
    assert torch.equal(steps, found["steps_to_next_obs"])


class Noise(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (40, 40), np.uint8), spaces.Text(3)

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, False, False, {}


def test_frames_are_stored_once():
    envs = SyncVectorEnv([lambda: gymnasium.wrappers.FrameStackObservation(Noise(), 4)] * 3)
    with Record(envs, rb := SharedReplayBuffer(300, dedup={"observation": -3})) as envs:
        play(envs, 100, AutoresetMode.NEXT_STEP)
    assert rb.stats()["heap_bytes"] < 1.1 * 300 * 40 * 40
    assert {type(action) for action in rb["action"]} == {str}


def test_slow_environments_rows_are_not_held(monkeypatch):
    monkeypatch.setattr(record, "_LONGEST_HOLD", 0)
    play(Record(Walk(), rb := SharedReplayBuffer(9)), 3)
    assert len(rb) == 3


def test_episode_does_not_go_on_across_rows_that_were_lost():
    class Failing(SharedReplayBuffer):
        def extend(self, rows):
            if rows["action"]["stride"] == 1:
                raise TimeoutError
            return super().extend(rows)

    (env := Record(Walk(), rb := Failing(9), batch_size=1)).reset()
    env.step({"stride": 0})
    with pytest.raises(TimeoutError):
        env.step({"stride": 1})
    env.step({"stride": 0})
    assert len(rb["collector", "traj_ids"].unique()) == 2


def test_refusals():
    with pytest.raises(TypeError, match="not a list"):
        Record([Walk()], None)
    (env := Walk()).observation_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(TypeError, match=r"Sequence.*ragged="):
        Record(env, None)
    with pytest.raises(TypeError, match=r"not to a str.*attach"):
        Record(Walk(), "run")
    with pytest.raises(TypeError, match=r"gymnasium\.Wrapper"):
        type("Mine", (Record,), {})(Walk(), None)
    (env := Record(Walk(), SharedReplayBuffer(9))).reset()
    with pytest.raises(ValueError, match="does not fit its space"):
        env.step({"stride": 0.5})


def test_it_imports_no_torch(processes):
    source = """
        import sys, gymnasium, trl_shared
        rb = trl_shared.numpy.ReplayBuffer(9)
        with trl_shared.gym.Record(gymnasium.make("Pendulum-v1"), rb) as env:
            env.reset(), env.step([0.5])
        print(len(rb), "torch" in sys.modules)
    """
    assert output_of(processes.program(source)).split() == ["1", "False"]


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "fork"])
def test_copy_writes_its_own_steps_to_the_same_buffer(way, processes):
    def go_on(env):
        with env:
            env.step({"stride": 0})

    play(env := Record(Walk(), rb := SharedReplayBuffer(9)), 1)
    if way == "fork":
        processes.start(lambda: go_on(env)).result()
    else:
        go_on(copy.deepcopy(env) if way == "deepcopy" else pickle.loads(pickle.dumps(env)))
    go_on(env)
    assert (len(rb), len(rb["collector", "traj_ids"].unique())) == (3, 2)


def test_spec_makes_the_environment_again():
    """As Gymnasium's `check_env` does."""
    env = Record(gymnasium.make("CartPole-v1"), SharedReplayBuffer(9))
    assert env.spec.make().observation_space == env.observation_space


def test_vector_that_ignores_the_mask_starts_new_episodes():
    envs = gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point")
    with Record(envs, rb := SharedReplayBuffer(9)) as envs:
        for options in (None, {"reset_mask": np.array([True, False])}):
            envs.reset(options=options)
            envs.step(np.zeros(2, int))
    assert len(rb["collector", "traj_ids"].unique()) == 4


def test_no_step_starts_from_before_a_reset_that_failed():
    class Interrupted(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            found = super().reset(seed=seed)
            if options:
                raise TimeoutError
            return found

    with Record(Interrupted(Walk()), rb := SharedReplayBuffer(9)) as env:
        play(env, 1)
        with pytest.raises(TimeoutError):
            env.reset(options={"fails": True})
        env.step({"stride": 1})
    assert len(rb) == 1


@pytest.mark.filterwarnings("ignore:__array")
def test_flags_may_be_tensors():
    class OfTensors(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            observations, *outcome, info = super().step(actions)
            return observations, *map(torch.as_tensor, outcome), info

    with Record(OfTensors(SyncVectorEnv([Walk] * 2)), rb := SharedReplayBuffer(99)) as envs:
        play(envs, 20, AutoresetMode.NEXT_STEP)
    assert_replays(rb)


def test_observation_is_not_scrambled_to_fit_its_space():
    space = spaces.Box(0, 255, (20, 80), np.uint8)
    env = gymnasium.wrappers.TransformObservation(Noise(), lambda frame: frame, space)
    with pytest.raises(ValueError, match=r"\(40, 40\).*\(1, 20, 80\)"):
        Record(env, SharedReplayBuffer(9)).reset()

"""G5: arrays, records and observations of other libraries are stored as what they hold."""

import array
import collections
import dataclasses
import itertools

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from tests.replay.rows import assert_same
from tests.warned import warns_once
from trl_shared import SharedDataset, SharedReplayBuffer, SharedStorage

X = np.array([1, 2, 3], np.uint8)


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return X


class OnlyDlpack:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


ARRAY_LIKES = {
    "__array__": OnlyArray(),
    "DLPack": OnlyDlpack(),
    "array module": array.array("B", X),
    "memoryview": memoryview(X),
    "Series": pd.Series(X),
    "deque": collections.deque(X),
    "objects": np.array(list(X), object),
}


@pytest.mark.parametrize("form", ARRAY_LIKES)
def test_array_like(form):
    rb, value = SharedReplayBuffer(8), ARRAY_LIKES[form]
    rb.add({"x": value})
    rb.extend([{"x": value}, {"x": X}])
    rb.extend({"x": [value, value]})
    rb[0] = {"x": value}
    assert_same(rb["x"], torch.from_numpy(X).repeat(5, 1))
    assert SharedDataset.create({"x": value})["x"].tolist() == [1, 2, 3]


Step = dataclasses.make_dataclass("Step", ["x", "y"])
Transition = collections.namedtuple("Transition", "x y")
COLUMNS = {"x": np.array([1.5, 2.5], "f4"), "y": np.array([3, 4])}
STRUCTURED = np.rec.fromarrays(COLUMNS.values(), names=list(COLUMNS))


def in_hdf5(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        file.update(COLUMNS)
    return h5py.File(folder / "data.h5")


def in_npz(folder):
    np.savez(folder / "data.npz", **COLUMNS)
    return np.load(folder / "data.npz")


RECORDS = {
    "dataclass": lambda _: Step(**COLUMNS),
    "dataclasses": lambda _: [Step(*row) for row in zip(*COLUMNS.values(), strict=True)],
    "named tuple": lambda _: Transition(**COLUMNS),
    "named tuples": lambda _: [Transition(*row) for row in zip(*COLUMNS.values(), strict=True)],
    "structured array": lambda _: STRUCTURED,
    "its rows": lambda _: list(STRUCTURED),
    "DataFrame": lambda _: pd.DataFrame(COLUMNS, index=[7, 5]),
    "HDF5": in_hdf5,
    "npz": in_npz,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", RECORDS)
def test_records(tmp_path, form):
    rb, data, expected = SharedReplayBuffer(8), RECORDS[form](tmp_path), TensorDict(COLUMNS, [2])
    rb.extend(data)
    rb.extend(data)
    assert_same(rb[:].exclude("index"), torch.cat([expected] * 2))
    stored = SharedDataset.create(data)
    assert (stored[:][0] if "named" in form else stored["x"]).tolist() == [1.5, 2.5]


def test_row_of_a_data_frame_keeps_its_dtype():
    (rb := SharedReplayBuffer(2)).add(pd.DataFrame({"time": [1e9 + 0.5]}).iloc[0])
    assert rb["time"].tolist() == [1e9 + 0.5]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_label_is_never_written_to_a_file(tmp_path, mode):
    in_hdf5(tmp_path).close()
    files = TensorDict.from_h5(tmp_path / "data.h5", mode=mode, batch_size=[2])
    mapped = TensorDict(COLUMNS, [2]).memmap_(tmp_path / "mapped")
    rb, plain = TensorDictReplayBuffer(storage=SharedStorage(8)), TensorDict(COLUMNS, [2])
    for data in (files, mapped, plain.clone().lock_(), plain):
        rb.extend(data)
        assert ("index" in data) == (data is plain)
    assert rb["y"].tolist() == [3, 4] * 4


SPACES = {
    "Discrete": spaces.Discrete(5),
    "Box": spaces.Box(0, 1, (2,)),
    "Text": spaces.Text(6),
    "Tuple": spaces.Tuple([spaces.Discrete(9)] * 3),
    "mixed Tuple": spaces.Tuple([spaces.Box(0, 1, (3,)), spaces.Discrete(9), spaces.Text(4)]),
    "Dict": spaces.Dict(
        image=spaces.Box(0, 255, (2, 2), np.uint8),
        mission=spaces.Text(6),
        pair=spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(n=spaces.Discrete(9))]),
    ),
}


class RandomEnv(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        is_done = bool(self.np_random.random() < 0.3)
        info = {"score": 1.5, "cause": "fell"} if is_done else {}
        return self.observation_space.sample(), 0.5 if is_done else 0, is_done, False, info


def plain(value):
    """Nested lists and dicts. A TensorDict has a Tuple's items under "0", "1" and so on."""
    if isinstance(value, TensorDict | dict):
        items = {key: plain(value[key]) for key in list(value.keys())}
        return list(items.values()) if "0" in items else items
    if isinstance(value, tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


FIELDS = "observation", "reward", "terminated", "truncated", "info"


@pytest.mark.filterwarnings("ignore:adding column", "ignore:.*began with integers")
@pytest.mark.parametrize("space", SPACES)
def test_steps_of_one_environment(space):
    env, rb = RandomEnv(SPACES[space]), SharedReplayBuffer(64, fields=FIELDS)
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(20)]
    for step in steps[:10]:
        rb.add(step)
    rb.extend(steps[10:])
    for row, (observation, reward, is_done, *_) in zip(rb[:], steps, strict=True):
        assert (plain(row["observation"]), row["reward"]) == (plain(observation), reward)
        assert plain(row["info"]) == {"score": 1.5 * is_done, "cause": "fell" if is_done else None}


@pytest.mark.filterwarnings("ignore:adding column")
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("dtypes", [None, {"info": object}])
@pytest.mark.parametrize("space", SPACES)
def test_steps_of_a_vector_environment(space, dtypes, count):
    envs = gym.vector.SyncVectorEnv([lambda: RandomEnv(SPACES[space])] * count)
    rb, observations = SharedReplayBuffer(64, fields=FIELDS, dtypes=dtypes, optional=["info"]), []
    envs.reset(seed=0)
    for _ in range(12):
        rb.extend(step := envs.step([0] * count))
        observations += gym.vector.utils.iterate(envs.observation_space, step[0])
    assert [plain(row["observation"]) for row in rb[:]] == list(map(plain, observations))
    causes = [plain(row["info"]).get("cause") for row in rb[:]]
    assert (
        causes == ["fell" if is_done else None for is_done in rb["terminated"]] != [None] * len(rb)
    )


def test_tuple_as_long_as_the_batch_holds_rows_and_warns_once_if_it_may_not():
    rb, square = SharedReplayBuffer(8), (np.array([1, 2]), np.array([3, 4]))
    with warns_once("'obs' is a tuple of 2 items.*np.stack"):
        for _ in range(2):
            rb.extend({"obs": square, "reward": np.zeros(2)})
    assert rb["obs"].tolist() == [[1, 2], [3, 4]] * 2


@pytest.mark.parametrize("value", [["a", "b"], {"x": np.arange(2)}])
def test_tuple_of_like_values_holds_rows_whatever_their_length(value):
    rb = SharedReplayBuffer(8)
    for _ in range(2):
        rb.extend({"value": (value, value), "reward": (0.5, 1.5)})
    assert [plain(row["value"]) for row in rb[:]] == [plain(value)] * 4


def test_dict_of_lists_of_arrays_in_a_plain_buffer():
    rb, rows = ReplayBuffer(storage=SharedStorage(8)), [np.arange(3) + 10 * n for n in range(5)]
    rb.extend({"obs": rows})
    assert rb[:]["obs"].tolist() == np.stack(rows).tolist()


def test_dtypes_decide_whatever_the_first_write_has():
    dtypes = {"reward": torch.float64, ("next", "x"): np.uint8, "done": bool, "info": object}
    rb = SharedReplayBuffer(4, dtypes=dtypes)
    rb.add({"reward": 0, "next": {"x": [1, 2]}, "done": 0, "info": {"lives": 3}})
    rb.add({"reward": 0.1, "next": {"x": [3.0, 4.0]}, "done": True, "info": {}})
    with pytest.raises(TypeError, match="dtypes="):
        rb.add({"reward": 0, "next": {"x": [0.5, 0]}, "done": 0, "info": {}})
    assert_same(rb["next", "x"], torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8))
    assert (rb["reward"].tolist(), rb["done"].tolist()) == ([0, 0.1], [False, True])
    assert rb["info"] == [{"lives": 3}, {}]


@pytest.mark.parametrize("first", [None, ["a", 1], {1: "a"}, np.array(["a", "b"]), [None, 1.5]])
def test_first_value_that_is_no_array_makes_a_non_tensor_column(first):
    rb = SharedReplayBuffer(4)
    rb.add({"x": 1.0, "other": first})
    rb.add({"x": 1.0, "other": (1, "b")})
    assert repr(rb["other"]) == repr([first, (1, "b")])


@pytest.mark.parametrize("shapes", [((2,), (2, 1)), ((2, 1), (2,)), ((2, 1, 3), (2, 3, 1))])
def test_shapes_may_differ_by_dimensions_of_size_one(shapes):
    rb, values = SharedReplayBuffer(8), torch.rand(shapes[0])
    other = values.reshape(shapes[1])
    rb.extend({"x": values})
    rb.extend({"x": other})
    rb.extend([{"x": values[0]}, {"x": other[1]}])
    rb[:2] = {"x": other}
    assert_same(rb["x"], torch.cat([values] * 3))


def list_in_itself():
    values = [1.0]
    return values.extend([values] * 9) or values


def only_itself():
    values = []
    return values.extend([values] * 9) or values


def view_of_freed_storage():
    view = torch.ones(4)[2:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("bad", [list_in_itself, only_itself, view_of_freed_storage])
@pytest.mark.parametrize("cls", [ReplayBuffer, TensorDictReplayBuffer])
def test_value_that_would_hang_or_crash_is_refused(processes, cls, bad, is_first):
    rb = cls(storage=SharedStorage(4))
    if not is_first:
        rb.add({"x": torch.ones(2)})
    for write in (rb.add, rb.extend, lambda row: rb.extend([row])):
        with pytest.raises((TypeError, ValueError), match="'x'"):
            processes.call(lambda write=write: write({"x": bad()}))
    assert len(rb) == (not is_first)


@pytest.mark.parametrize("other", [{}, {"note": "text has no fast path"}])
def test_rows_may_mix_unsigned_arrays_with_tensors(other):
    rb = SharedReplayBuffer(4)
    rb.extend([{"n": torch.tensor([-1]), **other}, {"n": np.array([65535], np.uint16), **other}])
    assert rb[:]["n"].tolist() == [[-1], [65535]]


def test_rows_of_a_list_may_have_their_keys_in_any_order():
    (rb := SharedReplayBuffer(8)).add({"a": 0, "b": 0, "c": 0})
    rb.extend([{key: "abc".index(key) for key in keys} for keys in itertools.permutations("abc")])
    assert [rb[1:][key].tolist() for key in "abc"] == [[0] * 6, [1] * 6, [2] * 6]

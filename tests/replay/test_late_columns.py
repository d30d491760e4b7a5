"""Keys that come after the first write, keys that go, and integers that become floats."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement

from tests.processes import shared_integers, wait_for
from tests.replay.rows import assert_same, batch, ids_in
from tests.warned import warns_once
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
    attach,
    load,
)

pytestmark = pytest.mark.filterwarnings("ignore:adding column", "ignore:.*began with integers")


def with_key(ids, key="loc"):
    data = batch(ids)
    return data.set(key, data["id"][..., None].expand(*data.shape, 2) + 0.5)


def values_of(data, key="loc"):
    return data[key][..., 0].tolist()


def other_handle(rb):
    other = pickle.loads(pickle.dumps(rb))
    other[:]
    return other


def test_new_key_is_added_for_every_handle_with_one_warning(make):
    rb = make(8, batch_size=64)
    rb.extend(batch([1, 2]))
    (stale := other_handle(rb)).sample()
    with warns_once("adding column 'loc'.*new_keys="):
        rb.extend(with_key([3]))
        rb.add(with_key(4))
    sample = stale.sample()
    assert values_of(sample) == [(n + 0.5) * (n > 2) for n in ids_in(sample)]
    assert values_of(stale[:]) == [0, 0, 3.5, 4.5]


@pytest.mark.parametrize("read", [lambda rb: rb[1]["loc"], lambda rb: rb["loc"][1]])
def test_the_next_read_of_any_kind_has_it(read):
    (rb := SharedReplayBuffer(8)).add(batch(1))
    stale = other_handle(rb)
    rb.add(with_key(2))
    assert read(stale).tolist() == [2.5, 2.5]


@pytest.mark.parametrize("sampler", [SharedPrioritizedSampler, SamplerWithoutReplacement])
def test_every_sampler_follows(sampler):
    (rb := SharedReplayBuffer(8)).add(batch(1))
    (stale := other_handle(rb)).set_sampler(sampler())
    stale.sample(1)
    rb.add(with_key(2))
    sample = stale.sample(2)
    assert values_of(sample) == [2.5 * (n == 2) for n in ids_in(sample)]


def test_late_flag_ends_episodes():
    rb = SharedReplayBuffer(16, sampler=SharedSliceSampler(2), batch_size=200)
    rb.extend({"step": [0, 1], "episode": [0, 0]})
    rb.sample()
    rb.extend(
        {"step": [2, 3, 4], "episode": [0, 0, 0], "next": {"done": [[True], [False], [False]]}}
    )
    assert set(rb.sample()["step"][::2].tolist()) == {0, 1, 3}


def test_row_without_the_key_never_shows_an_earlier_rows_value():
    (rb := SharedReplayBuffer(3)).add(batch(0))
    unaware = other_handle(rb)
    rb.extend(with_key([1, 2, 3]).set("note", "text"))
    unaware.add(batch(4))
    rb.add(batch(5))
    assert ids_in(rb[:]) == [3, 4, 5]
    assert (values_of(rb[:]), rb["note"]) == ([3.5, 0, 0], ["text", None, None])


@pytest.mark.parametrize("key", [("next", "extra"), ("info", "episode", "return")])
def test_nested_key(key):
    (rb := SharedReplayBuffer(8)).add(batch(1))
    rb.extend([batch(2), with_key(3, key), batch(4)])
    assert values_of(rb[:], key) == [0, 0, 3.5, 0]


def test_lanes():
    rb = SharedReplayBuffer(8, ndim=2)
    rb.extend(batch([[1], [2]]))
    rb.extend(with_key([[3], [4]]))
    rb["value"] = rb["id"] * 2
    assert (values_of(rb[:]), rb["value"].tolist()) == ([[0, 3.5], [0, 4.5]], [[2, 6], [4, 8]])


def test_settings_may_name_keys_that_come_later():
    rb = SharedReplayBuffer(8, compress=["pixels"], dtypes={"loc": torch.float16})
    rb.add(batch(1))
    unaware = other_handle(rb)
    rb.add(with_key(2).set("pixels", torch.full((64, 64), 7, dtype=torch.uint8)))
    assert rb["loc"].dtype is torch.float16
    assert rb["pixels"].sum((1, 2)).tolist() == [0, 7 * 64 * 64]
    assert 0 < unaware.stats()["heap_bytes"] < 64 * 64


EDITS = {
    "key": lambda rb: rb.__setitem__("value", torch.tensor([0.0, 9.0])),
    "set_": lambda rb: rb.set_("value", [0.0, 9.0]),
    "set_at_": lambda rb: rb.set_at_("value", torch.tensor([9.0]), [1]),
    "row": lambda rb: rb.__setitem__(1, batch(2).set("value", 9.0)),
    "update_": lambda rb: rb.update_(TensorDict(value=[0.0, 9.0], batch_size=[2])),
    "write_all": lambda rb: rb.write_all(rb[:].set("value", torch.tensor([0.0, 9.0]))),
    "update_if_present": lambda rb: rb.update_if_present(
        index=[1], generation=[0], patch={"value": torch.tensor([9.0])}
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_may_add_a_key(edit):
    (rb := SharedReplayBuffer(4)).extend(batch([1, 2]))
    stale = other_handle(rb)
    EDITS[edit](rb)
    assert (ids_in(stale[:]), stale["value"].tolist()) == ([1, 2], [0, 9])


def test_edit_of_other_keys_keeps_a_late_one():
    (rb := SharedReplayBuffer(4)).add(batch(1))
    unaware = other_handle(rb)
    rb.add(with_key(2))
    unaware[1] = batch(7)
    assert (ids_in(rb[:]), values_of(rb[:])) == ([1, 7], [0, 2.5])


@pytest.mark.parametrize(
    "refused",
    [
        lambda rb: rb.extend(with_key([3]).exclude("id")),
        lambda rb: rb.extend(with_key([3]).set("observation", torch.ones(1, 5))),
        lambda rb: rb.extend(batch([3]).to_dict() | {"loc": [1.0, 2.0]}),
        lambda rb: rb.extend(with_key([3, 4, 5]), timeout=0),
        lambda rb: rb.__setitem__("loc", torch.ones(7)),
        lambda rb: rb.__setitem__(3, with_key(3)),
        lambda rb: rb.shutdown() or rb.add(with_key(3)),
    ],
)
def test_refused_write_adds_no_key(refused):
    (rb := SharedReplayBuffer(4, consume_after_n_samples=1)).extend(batch([1, 2]))
    with pytest.raises((IndexError, KeyError, RuntimeError, TimeoutError, ValueError)):
        refused(rb)
    assert "loc" not in rb[:]


def test_warning_that_is_an_error_changes_nothing():
    (rb := SharedReplayBuffer(4)).add(batch(1))
    warnings.simplefilter("error")
    with pytest.raises(UserWarning):
        rb.add(with_key(2))
    assert_same(rb[:].exclude("index"), batch([1]))


def test_ignored_key_is_dropped_with_one_warning(make):
    (rb := make(8, new_keys="ignore")).add(batch(1))
    with warns_once("'loc' will be dropped"):
        rb.extend(with_key([2]))
        rb.add(with_key(3))
    assert_same(rb[:].exclude("index"), batch([1, 2, 3]))


def test_new_key_can_be_an_error(make):
    (rb := make(8, new_keys="error")).add(batch(1))
    for write in (lambda: rb.add(with_key(2)), lambda: rb.set_("loc", torch.ones(1))):
        with pytest.raises(KeyError, match="'loc' is not in this buffer"):
            write()
    assert_same(rb[:].exclude("index"), batch([1]))


def test_only_optional_keys_of_the_first_write_may_be_missing(make):
    (rb := make(8, optional=["loc", "info"])).add(with_key(1).set(("info", "lives"), 3))
    rb.extend([batch(2), with_key(3)])
    with pytest.raises(KeyError, match=r"'id' is missing, though the data has the new.*'di'"):
        rb.add(batch(4).rename_key_("id", "di"))
    assert (values_of(rb[:]), rb["info", "lives"].tolist()) == ([1.5, 0, 3.5], [3, 0, 0])


@pytest.mark.filterwarnings("error")
def test_labels_of_a_sample_are_no_keys():
    (rb := SharedReplayBuffer(8, sampler=SharedPrioritizedSampler())).add(batch(1))
    rb.extend(rb.sample(2).set("td_error", torch.ones(2)))
    assert_same(rb[:].exclude("index"), batch([1, 1, 1]))


@pytest.mark.local_only("it is about the constructor")
def test_settings_bind_every_process():
    SharedReplayBuffer(4, name="run", new_keys="error", dtypes={"x": torch.int8}).add({"x": 1})
    with pytest.raises(KeyError, match="'y'"):
        SharedReplayBuffer(4, name="run").add({"x": 1, "y": 2})
    for other in ({"new_keys": "add"}, {"optional": ["x"]}, {"dtypes": {"x": torch.int16}}):
        with pytest.raises(ValueError, match=f"has {next(iter(other))}="):
            SharedStorage(4, name="run", **other)
    assert attach("run")["x"].dtype is torch.int8


def test_integers_become_floats_with_one_warning(make):
    rb = make(8)
    rb.extend([{"reward": 0}, {"reward": -3}])
    unaware = other_handle(rb)
    assert rb["reward"].dtype is torch.int64
    with warns_once("'reward' began with integers"):
        rb.add({"reward": 0.5})
        rb.add({"reward": 1.5})
    unaware.add({"reward": 4})
    assert_same(unaware["reward"], torch.tensor([0, -3, 0.5, 1.5, 4]))
    assert set(unaware.sample(300)["reward"].tolist()) == {0, -3, 0.5, 1.5, 4}


def test_integers_and_floats_replace_each_other_in_a_slot():
    (rb := SharedReplayBuffer(2)).extend({"reward": [7, 7]})
    unaware, editor = other_handle(rb), other_handle(rb)
    rb.extend({"reward": [0.5, 0.25]})
    unaware.add({"reward": 0})
    editor[1] = {"reward": 0}
    assert rb["reward"].tolist() == [0, 0]


def test_integers_of_an_array_stay_integers():
    (rb := SharedReplayBuffer(4)).add({"action": np.int64(1)})
    with pytest.raises(TypeError, match=r"'action'.*dtypes="):
        rb.add({"action": 0.5})


def test_checkpoint_keeps_late_columns_late(make, tmp_path):
    (rb := make(8)).add({"reward": 2})
    rb.add({"reward": 0.5, "loc": np.ones(2, "f4"), "note": "text"})
    rb.dumps(tmp_path)
    (target := make(8)).add({"reward": 1})
    target.add({"reward": 1, "other": 3})
    target.loads(tmp_path)
    for loaded in (load(tmp_path), target):
        loaded.add({"reward": 1})
        rows = sorted(loaded[:], key=lambda row: row["reward"])
        found = [(row["reward"], row["loc"][0], row["note"]) for row in rows]
        assert found == [(0.5, 1, "text"), (1, 0, None), (2, 0, None)]
    assert not target["other"].any()


@pytest.mark.local_only("a plain buffer is not served")
def test_plain_buffer_and_its_copy():
    rb = ReplayBuffer(storage=SharedStorage(4))
    rb.add({"x": 1})
    rb.add({"x": 2.5, "more": (np.ones(2, "f4"), 3)})
    expected = {"x": torch.tensor([1, 2.5]), "more": (torch.eye(2)[[1, 1]].T, torch.tensor([0, 3]))}
    assert_same(copy.deepcopy(rb)[:], expected)


def test_too_many_late_keys_are_refused():
    (rb := SharedReplayBuffer(2)).add({"x": 1})
    with pytest.raises(ValueError, match=r"1,024 columns.*dtypes="):
        rb.add({"x": 1} | dict.fromkeys(map(str, range(1025)), 1.0))
    assert set(rb[:].keys()) == {"x", "index"}


_ROWS = st.dictionaries(st.sampled_from("abc"), st.integers(-3, 3) | st.just(0.5))
_CALLS = st.tuples(st.integers(0, 2), st.none() | st.integers(0, 3), _ROWS)


@pytest.mark.local_only("each example makes a buffer")
@settings(max_examples=60)
@given(st.lists(_CALLS, max_size=12))
def test_handles_agree_with_a_list_of_dicts(calls):
    (rb := SharedReplayBuffer(4)).add({"id": 0})
    handles, slots, written = [other_handle(rb) for _ in range(3)], {0: {"id": 0}}, 1
    for handle, edited, row in calls:
        if edited is None:
            slots[written % 4] = row | {"id": written}
            handles[handle].add(slots[written % 4])
            written += 1
        elif edited in slots and row:
            handles[handle][edited] = row
            slots[edited] |= row
    for handle in handles:
        data = handle[:].exclude("index")
        assert {key for row in slots.values() for key in row} <= set(data.keys())
        for key, values in data.items():
            assert values.tolist() == [row.get(key, 0) for row in slots.values()]


def _add_keys(rb, writer, counts):
    """Every few rows bring a new key, which the other writers add too. Half the rows lack it."""
    for step in range(100_000):
        row = {"id": (number := 1 + writer + 4 * step), "reward": number}
        if step % 2:
            row |= {f"key{step // 8 % 24}": np.full(3, number), "reward": number + (step > 9) / 2}
        rb.add(row)
        counts[writer] += 1


def _check_keys(data):
    for row in data.exclude("index", "index_generation"):
        step, row = (number := int(row.pop("id")) - 1) // 4, row.to_dict()
        assert row.pop("reward") == number + 1 + (step % 2 and step > 9) / 2
        filled = {key: value.tolist() for key, value in row.items() if value.any()}
        assert filled == ({f"key{step // 8 % 24}": [number + 1] * 3} if step % 2 else {})


@pytest.mark.not_in_rpc_group("its writers are killed")
def test_writers_add_keys_at_once_and_die_doing_it(processes):
    rb, counts, choice = SharedReplayBuffer(16), shared_integers(4), random.Random(0)
    rb.add({"id": 1, "reward": 1})
    for rows in (4, 12, 30, 60, 120, 200):
        counts[:] = [0] * 4
        writers = [processes.start(_add_keys, rb, writer, counts) for writer in range(4)]
        wait_for(lambda rows=rows: _check_keys(rb.sample(4)) or max(counts) > rows)
        assert all(writer.process.is_alive() for writer in writers)
        for writer in choice.sample(writers, 4):
            writer.kill()
        _check_keys(rb[:])
    assert len(rb[:].keys()) == 3 + 24

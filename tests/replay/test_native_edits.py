"""The native paths of `rb[index]` and of edits give what the general ones do."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.episodes import steps
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, SharedSliceSampler, attach
from trl_shared.rows import indexing, update_if_present
from trl_shared.rows.by_index import try_assign, try_get, try_patch


@given(st.sampled_from([40, 300]), st.integers(1, 700), st.data())
def test_slots_in_any_order(capacity, written, data):
    rb = SharedReplayBuffer(capacity)
    rb.extend(batch(range(written)))
    expected = ids_in(rb[:])
    slots = data.draw(st.lists(st.integers(0, len(rb) - 1), min_size=1, max_size=40))
    rows, index = rb.storage._rows, torch.tensor(slots)
    assert try_assign(rows, index, batch(range(1000, 1000 + len(slots))))
    assert try_assign(rows, slots[0], batch([7])[0])
    for slot, number in [*zip(slots, range(1000, 2000), strict=False), (slots[0], 7)]:
        expected[slot] = number
    assert ids_in(rb[:]) == expected
    assert_same(try_get(rows, index), rb[slots])
    assert_same(try_get(rows, slots[0]), rb[slots][0])


def test_one_column_is_cast_and_leaves_the_others():
    rb = SharedReplayBuffer(4)
    rb.extend({"x": torch.zeros(3), "next": {"y": torch.zeros(3, 1)}})
    assert try_assign(rb.storage._rows, torch.tensor([2, 0]), torch.tensor([5, 6]), ("next", "y"))
    assert (rb["x"].tolist(), rb["next", "y"].tolist()) == ([0] * 3, [[6], [0], [5]])


@pytest.mark.parametrize("slot", [3, 4, 2**62])
def test_refused_edit_changes_nothing(slot):
    rb = SharedReplayBuffer(4, name="run")
    rb.extend(batch([1, 2, 3]))
    with pytest.raises(IndexError):
        rb[torch.tensor([0, slot])] = batch([8, 9])
    with pytest.raises(IndexError):
        rb[slot]
    with pytest.raises(ValueError, match="shape"):
        rb[torch.tensor([0, 1])] = batch([7, 8, 9])
    with pytest.raises(PermissionError):
        attach("run", readonly=True)[0] = batch([8])[0]
    assert ids_in(rb[:]) == [1, 2, 3]


@given(st.integers(1, 30), st.data())
def test_every_kind_of_index(written, data):
    rb = SharedReplayBuffer(12)
    rb.extend(batch(range(written)))
    rows, numbers = rb.storage._rows, st.integers(-len(rb), len(rb) - 1)
    arrays = st.lists(st.integers(0, len(rb) - 1), min_size=1, max_size=12).map(np.array)
    index = data.draw(numbers | arrays | st.slices(len(rb)))
    expected = indexing.get(rows, index)
    if not expected["id"].numel():
        return
    assert_same(try_get(rows, index), expected)
    assert torch.equal(try_get(rows, index, "observation"), expected["observation"])
    ids = np.array(ids_in(rb[:]))
    ids[index] += 100
    assert try_assign(rows, index, batch(ids[index].tolist()))
    assert ids_in(rb[:]) == ids.tolist()


@given(st.integers(1, 20), st.sampled_from([None, False, True]), st.data())
def test_conditional_update(written, require_newer, data):
    record = st.tuples(st.integers(0, min(written, 8) - 1), st.integers(0, 2), st.integers(0, 4))
    index, generation, version = torch.tensor(
        data.draw(st.lists(record, min_size=1, max_size=8))
    ).T.contiguous()
    records = index, generation, {"x": torch.arange(len(index)) + 0.5}
    versions = (None, None, False) if require_newer is None else ("v", version, require_newer)
    fast, general = (SharedReplayBuffer(8) for _ in range(2))
    for rb in (fast, general):
        rb.extend({"x": torch.zeros(written), "v": torch.arange(written) % 4})
    if require_newer is None:
        found = [try_patch(fast.storage._rows, *records).tolist(), None]
    else:
        flags = update_if_present._try_versioned(fast.storage._rows, *records, *versions)
        found = [each.tolist() for each in flags]
    expected = update_if_present._update(general.storage._rows, *records, *versions)
    assert found == [each if each is None else each.tolist() for each in expected]
    assert_same(fast[:], general[:])


def test_only_an_edit_that_changes_a_flag_makes_samplers_rebuild():
    rb = SharedReplayBuffer(8, sampler=SharedSliceSampler(4))
    rb.extend(steps(1, range(8)))
    rows, done = rb.storage._rows, ("next", "done")

    def last_change():
        return rows.store.changes([rows.layout.column_of(done)]).edited

    rb[torch.tensor([5, 1])] = rb[[5, 1]]
    rb[:] = rb[:]
    assert last_change() == 0
    rb.set_at_(done, torch.tensor([False, True]), torch.tensor([1, 3]))
    assert last_change() == rows.store.state().operation
    assert set(rb.sample(400)["index"][::4].flatten().tolist()) == {0, 4}

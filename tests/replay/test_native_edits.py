"""The native paths of `rb[index]` and of edits give what the general ones do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedReplayBuffer, attach


@given(st.sampled_from([40, 300]), st.integers(1, 700), st.data())
def test_slots_in_any_order(capacity, written, data):
    rb = SharedReplayBuffer(capacity)
    rb.extend(batch(range(written)))
    expected = ids_in(rb[:])
    slots = data.draw(st.lists(st.integers(0, len(rb) - 1), min_size=1, max_size=40))
    rows, index = rb.storage._rows, torch.tensor(slots)
    assert rows.try_assign(index, batch(range(1000, 1000 + len(slots))))
    assert rows.try_assign(slots[0], batch([7])[0])
    for slot, number in [*zip(slots, range(1000, 2000), strict=False), (slots[0], 7)]:
        expected[slot] = number
    assert ids_in(rb[:]) == expected
    assert_same(rows.try_get(index), rb[slots])
    assert_same(rows.try_get(slots[0]), rb[slots[0] - len(rb)])


def test_one_column_is_cast_and_leaves_the_others():
    rb = SharedReplayBuffer(4)
    rb.extend({"x": torch.zeros(3), "next": {"y": torch.zeros(3, 1)}})
    assert rb.storage._rows.try_assign(torch.tensor([2, 0]), torch.tensor([5, 6]), ("next", "y"))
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

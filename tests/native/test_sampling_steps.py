"""A crash and a pause at each step of writing priorities, drawing and claiming."""

import numpy as np
import pytest

from tests.native.test_steps import BEFORE_COMMIT, STEPS
from tests.ring.draws import (
    LINEAR,
    by_priority,
    make_ring,
    seen_priorities,
    stored_priorities,
    update,
    write,
)
from trl_shared.ring.errors import Limited
from trl_shared.ring.streams import Streams

SLICES = "draws.LocalIndex(ring, False, draws.BY_FLAG), draws.SamplerParams(3)"


@pytest.fixture
def ring():
    ring = make_ring(4, name="ring")
    write(ring, [1, 2, 3])
    return ring


@pytest.mark.parametrize("fate", ["kill", "finish"])
@pytest.mark.parametrize("step", ["marked", "committed", "copying", "copied"])
def test_priorities_appear_with_their_rows(ring, stop_at, step, fate):
    index = by_priority(ring)
    victim = stop_at(step, "draws.write(ring, [4, 5], given=[2, 3])")
    if step in BEFORE_COMMIT:
        assert seen_priorities(index) == {1: 1, 2: 1, 3: 1}
        return
    assert seen_priorities(index) == {2: 1, 3: 1, 4: 2, 5: 3}
    update(ring, [3], 1.5, [0])  # before its writer has stored the first one
    getattr(victim, fate)()
    write(ring, [6])
    assert stored_priorities(ring) == [3, 3, 1, 1.5]
    assert seen_priorities(index) == {3: 1, 4: 1.5, 5: 3, 6: 3}


@pytest.mark.parametrize("given", [None, [2.0]])
def test_update_that_is_overtaken_leaves_the_new_row_alone(ring, stop_at, given):
    victim = stop_at("updating", "draws.update(ring, [0], 9, [0])")
    write(ring, [4, 5], given=given)
    victim.finish()
    assert stored_priorities(ring)[0] == (given or [1])[0]


@pytest.mark.parametrize("step", ["updating", "updated", "logging"])
def test_killed_learner_leaves_old_or_new_priorities_and_indexes_agree(stop_at, step):
    ring = make_ring(5000, name="ring")
    write(ring, range(1, 5001), given=[0.0] * 4998 + [1.0, 1.0])
    index = by_priority(ring)
    index.can_draw(LINEAR)
    stop_at(step, "draws.update(ring, [4999], 3)").kill()
    update(ring, [4997], 2)
    assert seen_priorities(index)[4998] == 2
    for _ in range(20):  # enough draws to compare every cell
        index.can_draw(LINEAR)
    expected = {4998: 2, 4999: 1, 5000: 1 if step == "updating" else 3}
    assert seen_priorities(index) == seen_priorities(by_priority(ring)) == expected


def test_update_whose_log_entry_comes_late_is_not_missed(stop_at):
    ring = make_ring(50_000, name="ring")
    write(ring, range(1, 50_001), given=[1.0] + [0.0] * 49_999)
    index = by_priority(ring)
    index.can_draw(LINEAR)
    victim = stop_at("logging", "draws.update(ring, [40_000], 3)")
    index.can_draw(LINEAR)
    victim.finish()
    assert seen_priorities(index) == {1: 1, 40_001: 3}


def test_row_replaced_after_its_draw_does_not_keep_the_weight(ring, stop_at):
    victim = stop_at("drawn", "draws.seen_priorities(draws.by_priority(ring))")
    write(ring, [4, 5, 6, 7], given=[1, 2, 4, 8])
    assert eval(victim.finish()) == {4: 1, 5: 2, 6: 4, 7: 8}


def test_row_replaced_as_an_index_catches_up_does_not_count_as_the_lightest(ring, stop_at):
    update(ring, [0, 1, 2], 8)
    victim = stop_at("viewed", "draws.seen_priorities(draws.by_priority(ring))")
    write(ring, [4, 5])
    assert set(eval(victim.finish()).values()) == {1}


def test_slice_that_loses_a_step_after_its_draw_is_drawn_anew(ring, stop_at):
    victim = stop_at("drawn", f"draws.draw({SLICES}, 1)")
    write(ring, [11, 12, 13], streams=Streams())
    assert eval(victim.finish()) == [((11, 12, 13), 1)]


def test_slice_that_an_edit_splits_after_its_draw_is_drawn_anew(ring, stop_at):
    victim = stop_at("drawn", f"draws.draw({SLICES}, 1)")
    done, ticket = np.ones(1, bool), np.ones(1, np.int64)
    ring.edit([0, 0, done.ctypes.data], 1, ticket.ctypes.data)
    assert victim.finish() == "None"


def test_index_that_is_lapped_as_it_catches_up_joins_nothing(ring, stop_at):
    victim = stop_at("reading", f"draws.draw({SLICES}, 20)")
    write(ring, [11, 12, 13], streams=Streams())
    assert set(eval(victim.finish())) == {((11, 12, 13), 1)}


@pytest.mark.parametrize("step", [step for step in STEPS if step not in ("staging", "copying")])
def test_killed_claim_is_whole_or_absent_and_blocks_nobody(ring, stop_at, step):
    victim = stop_at(step, "ring.claim(2, 3, 0)")
    ring.claim(1, 3, 0)
    victim.kill()
    write(ring, [4])
    assert ring.state().taken == (1 if step in BEFORE_COMMIT else 3)


@pytest.mark.parametrize("rival", [lambda ring: ring.claim(2, 3, 0), lambda ring: ring.restart()])
def test_claim_that_is_overtaken_is_refused(ring, stop_at, rival):
    victim = stop_at("marked", "ring.claim(2, 3, 0)")
    rival(ring)
    with pytest.raises(AssertionError, match=Limited.__name__):
        victim.finish()

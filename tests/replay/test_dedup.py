"""Frames that rows share are stored once, and every row comes back bit for bit."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement

import trl_shared
from tests.processes import DEADLINE, wait_for
from tests.replay.frames import EPISODE, FRAME, checked, frames_per_row, steps
from tests.replay.rows import assert_same
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
)

DEDUP = {"pixels": -3}
# An episode has one frame more than steps; and a 16th of the capacity is kept for sharing.
LEAST = (EPISODE + 1) / EPISODE
MOST = LEAST * 1.1


def stored(rb):
    return rb[:].exclude("index")


@pytest.mark.parametrize("compress", [None, ["pixels"]])
def test_every_way_to_a_buffer_shares_frames(make, compress):
    rb = make(200, dedup=DEDUP, compress=compress, batch_size=16)
    for start in range(0, 90, 10):
        rb.extend(steps(0, range(start, start + 10)))
    assert checked(rb[:]) == list(range(90))
    assert len(checked(rb.sample())) == 16
    assert LEAST <= frames_per_row(rb) < MOST


@pytest.mark.parametrize("padding", ["same", "zeros", "none"])
@pytest.mark.parametrize("size", [1, 7])
def test_interleaved_writers_round_the_ring(padding, size):
    rb = SharedReplayBuffer(300 * size, dedup=DEDUP)
    episodes = [steps(writer, 240 * size, padding).split(size) for writer in range(3)]
    for rows in itertools.chain(*zip(*episodes, strict=True)):
        rb.add(rows[0]) if size == 1 else rb.extend(rows)
    assert len(checked(rb[:], padding=padding)) == 300 * size
    assert frames_per_row(rb) < MOST + 3.3 / EPISODE * (padding == "none")


@pytest.mark.parametrize("form", ["lanes", "envs", "flattened"])
def test_several_environments(form):
    rb = SharedReplayBuffer(2000, ndim=1 + (form == "lanes"), dedup=DEDUP, batch_size=8)
    for rows in steps(torch.arange(6)[:, None], 60).split(5, 1):
        if form == "envs":
            for step in rows.unbind(1):
                rb.extend(step)
        else:
            rb.extend(rows if form == "lanes" else rows.reshape(-1))
    assert np.size(checked(rb[:])) == 360
    checked(rb.sample())
    assert frames_per_row(rb) < MOST


def test_environments_that_are_many_for_the_buffers_size(tmp_path):
    rb = SharedReplayBuffer(2000, dedup=DEDUP)
    for rows in steps(torch.arange(100), torch.arange(90)[:, None]).unbind(0):
        rb.extend(rows)
    rb.dumps(tmp_path)
    for buffer in (rb, trl_shared.load(tmp_path)):
        assert len(checked(buffer[:])) == 2000
        assert frames_per_row(buffer) < 1.7  # of 5, if no step found its predecessor


def test_edits_of_stacks_leave_bounded_memory():
    rb = SharedReplayBuffer(20, dedup=DEDUP)
    rb.extend({"pixels": (stacks := torch.rand(20, 4, 32, 32))})
    for _ in range(30):
        rb.set_("pixels", stacks := torch.rand_like(stacks))
    assert torch.equal(rb["pixels"], stacks)
    assert rb.stats()["heap_size"] < 3 << 20  # of the 10 MB that were written


def test_next_states_several_steps_on():
    rb = SharedReplayBuffer(1000, dedup=DEDUP)
    for rows in steps(0, 120, n_steps=9).split(4):
        rb.extend(rows)
    assert checked(rb[:], n_steps=9) == list(range(120))
    assert frames_per_row(rb) < MOST


FORMS = {
    "channels last": (-1, lambda stacks: stacks.movedim(1, -1), FRAME),
    "counted from the front": (0, lambda stacks: stacks, FRAME),
    "in the middle": (-2, lambda stacks: stacks.movedim(1, 2), FRAME),
    "floats, channels last": (-1, lambda stacks: stacks.movedim(1, -1).float(), 4 * FRAME),
    "doubles, channels last": (-1, lambda stacks: stacks.movedim(1, -1).double(), 8 * FRAME),
    "RGB": (-4, lambda s: torch.stack([s, s + 1, s + 2], 2), 3 * FRAME),
    "RGB, joined": (-3, lambda s: torch.stack([s, s + 1, s + 2], 2).flatten(1, 2), 3 * FRAME),
    "RGB, joined last": (
        -1,
        lambda s: torch.stack([s, s + 1, s + 2], 2).flatten(1, 2).movedim(1, -1),
        3 * FRAME,
    ),
    "two cameras in one": (-3, lambda s: torch.stack([s, s + 1], 1), 2 * FRAME),
    "no stack": (None, lambda stacks: stacks[:, -1].flatten(1).half(), 2 * FRAME),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("compress", [None, ["pixels"]])
def test_forms_of_stacks(form, compress):
    dim, convert, frame = FORMS[form]
    data = steps(0, 60)
    for key in ("pixels", ("next", "pixels")):
        data[key] = convert(data[key])
    rb = SharedReplayBuffer(400, dedup={"pixels": dim}, compress=compress)
    for rows in data.split(25):
        rb.extend(rows.clone())
    assert_same(stored(rb), data)
    assert frames_per_row(rb, frame) < MOST


def test_twins_and_nested_keys():
    now, after = (steps(0, 60)[key] for key in ("pixels", ("next", "pixels")))

    def cameras(stacks):
        return {"left": stacks, "right": stacks + 1, "lives": torch.ones(60)}

    data = {"obs": cameras(now), "next_obs": cameras(after), "agent": {"view": now + 2}}
    data["agent"]["next_view"] = after + 2
    rb = SharedReplayBuffer(400, dedup={"obs": -3, ("agent", "view"): -3})
    rb.extend(data)
    assert_same(stored(rb), TensorDict(data, [60]))
    assert frames_per_row(rb) == pytest.approx(3 * LEAST)


def test_frames_are_compared_after_the_cast():
    rb = SharedReplayBuffer(400, dedup=["state"], dtypes={"state": torch.float32})
    states = np.random.default_rng(0).random((11, 17))
    rb.add({"state": states[0], "next_state": states[1].astype("f4")})
    for state, after in itertools.pairwise(states[1:]):
        rb.add({"state": state + 1e-13, "next_state": after.tolist()})
    assert torch.equal(rb["state"], torch.from_numpy(states[:-1]).float())
    assert rb.stats()["heap_bytes"] == 11 * 17 * 4


def test_frames_that_differ_in_one_bit_stay_apart():
    frames = torch.zeros(1100 + 3, 275)
    frames.view(torch.uint8)[:1100].fill_diagonal_(1)
    frames[-2], frames[-1] = -0.0, torch.nan
    data = TensorDict(x=frames.repeat_interleave(2, 0), batch_size=[2 * len(frames)])
    rb = SharedReplayBuffer(5000, dedup=["x"])
    for rows in data.split(301):
        rb.extend(rows.clone())
    assert_same(stored(rb), data)


def test_data_that_shares_nothing_keeps_all_its_rows():
    rb, noise = SharedReplayBuffer(50, dedup=DEDUP), torch.rand(200, 4, 5, 5)
    for rows in noise.split(30):
        rb.extend({"pixels": rows})
    assert torch.equal(rb["pixels"], noise[-50:])


def test_one_frame_that_keeps_coming_back_holds_no_others():
    rb = SharedReplayBuffer(100, dedup=DEDUP)
    for rows in steps(0, 1500, "zeros").split(30):
        rb.extend(rows)
    assert frames_per_row(rb) < 1.4
    checked(rb[:], padding="zeros")


@pytest.mark.parametrize(
    "sampler", [None, SamplerWithoutReplacement, SharedPrioritizedSampler, SharedSliceSampler]
)
@pytest.mark.parametrize("compress", [None, ["pixels"]])
def test_every_sampler(sampler, compress):
    sampler = sampler and (sampler(5) if sampler is SharedSliceSampler else sampler())
    rb = SharedReplayBuffer(100, dedup=DEDUP, compress=compress, sampler=sampler, batch_size=20)
    for rows in steps(0, 250).split(25):
        rb.extend(rows)
    for data in (rb.sample(), *rb.batches(num_batches=2)):
        assert min(checked(data)) >= 150


def test_edits_change_only_their_rows():
    rb, expected = SharedReplayBuffer(40, dedup=DEDUP), steps(0, 40)
    rb.extend(expected.clone())
    rb[[3, 20]] = expected[[3, 20]] = steps(1, [5, 6])
    pixels = expected["pixels"][7]
    pixels[2, 0, 0] += 1
    rb.set_at_("pixels", pixels, 7)
    patch = {("next", "pixels"): torch.zeros_like(pixels)[None]}
    rb.update_if_present(index=[8], generation=[0], patch=patch)
    expected["next", "pixels"][8] = 0
    assert_same(stored(rb), expected)


def test_queue():
    rb = SharedReplayBuffer(40, dedup=DEDUP, consume_after_n_samples=1, batch_size=30)
    taken = []
    for rows in steps(0, 300).split(30):
        rb.extend(rows, timeout=0)
        taken += checked(rb.sample())
    rb.extend(steps(0, range(300, 307)))
    rb.shutdown()
    assert taken + checked(rb.sample()) == list(range(307))


@pytest.mark.filterwarnings("ignore:adding ")
def test_key_that_comes_late():
    rb = SharedReplayBuffer(400, dedup=DEDUP)
    rb.add(steps(0, 1)[0].exclude("pixels", ("next", "pixels")))
    rb.extend(steps(0, range(1, 60)))
    assert not rb[0]["pixels"].any()
    assert checked(rb[1:]) == list(range(1, 60))
    assert frames_per_row(rb) < MOST


@pytest.mark.parametrize("compress", [None, ["pixels"]])
def test_checkpoint_has_each_frame_once(tmp_path, compress):
    rb = SharedReplayBuffer(4000, dedup=DEDUP, compress=compress)
    for rows in steps(torch.arange(8)[:, None], 300).unbind(1):
        rb.extend(rows)
    rb.dumps(tmp_path)
    size = (tmp_path / "storage/trl_shared.values").stat().st_size
    assert size / 2400 / FRAME == pytest.approx(LEAST, 0.03 if compress else 1e-9)

    for loaded in (trl_shared.load(tmp_path), copy.deepcopy(rb)):
        assert_same(stored(loaded), stored(rb))
        assert frames_per_row(loaded) < MOST
    plain = trl_shared.load(tmp_path, dedup=[], compress=[])
    assert_same(stored(plain), stored(rb))
    assert "heap_bytes" not in plain.stats()
    rb.empty()
    rb.load_state_dict(plain.state_dict())
    assert_same(stored(rb), stored(plain))
    assert frames_per_row(rb) < MOST


def test_memory_is_that_of_all_files():
    sizes = []
    for dedup in (None, DEDUP):
        rb = SharedReplayBuffer(9000, dedup=dedup)
        empty = rb.stats()["memory_bytes"]
        for rows in steps(0, 9000).split(100):
            rb.extend(rows)
        sizes.append((rb.stats()["memory_bytes"] - empty) / 9000)
    assert sizes[0] == pytest.approx(8 * FRAME, 0.2)  # a server has receipts too
    assert sizes[0] - sizes[1] == pytest.approx(7 * FRAME - 8 * 16, 0.06)


@pytest.mark.local_only("it builds its own storage")
def test_plain_buffer_of_tuples():
    rb, data = ReplayBuffer(storage=SharedStorage(400, dedup={"obs": -3})), steps(0, 60)
    rb.extend({"obs": data["pixels"], "next_obs": data["next", "pixels"]})
    assert torch.equal(rb[:]["next_obs"], data["next", "pixels"])
    assert rb.stats()["heap_bytes"] == 62 * FRAME


@pytest.mark.local_only("settings are refused where the buffer is made")
def test_bad_dedup():
    for bad in (True, 3, {3: -1}, [("pixels", -3)]):
        with pytest.raises(TypeError, match="dedup must map keys"):
            SharedStorage(8, dedup=bad)
    with pytest.raises(TypeError, match="dimension in dedup"):
        SharedStorage(8, dedup={"pixels": "last"})
    with pytest.warns(UserWarning, match=r"dedup= names a key.*pixel"):
        SharedReplayBuffer(8, dedup={"pixel": -3}).extend(steps(0, 2))
    rb = SharedReplayBuffer(8, dedup={"pixels": -4}, name="frames")
    with pytest.raises(ValueError, match=r"along dimension -4.*shape \(4, 10, 12\)"):
        rb.extend(steps(0, 2))
    rb.extend({"pixels": torch.zeros(2, 4, 3, 5, 5)})
    with pytest.raises(ValueError, match="has dedup="):
        SharedStorage(8, dedup=DEDUP, name="frames")


@pytest.mark.local_only("it makes many buffers")
@settings(max_examples=60)
@given(st.data())
def test_any_history_matches_a_plain_buffer(data):
    draw, seed = data.draw, data.draw(st.integers(0, 99))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 19, 40]), min_size=1, max_size=3))
    dim = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    dtype = draw(st.sampled_from([torch.uint8, torch.float32, torch.int16]))
    size, generator = draw(st.integers(1, 40)), torch.Generator().manual_seed(seed)
    compress = draw(st.sampled_from([None, ["x"]]))
    ours, plain = (
        SharedReplayBuffer(size, dedup={"x": dim}, compress=compress),
        SharedReplayBuffer(size),
    )

    def values(count):
        """Few distinct frames, so that they repeat in every pattern."""
        lead = [n if dim is not None and d == dim % len(shape) else 1 for d, n in enumerate(shape)]
        kinds = torch.randint(4, (count, *lead), generator=generator)
        return (kinds * (1 + torch.arange(shape[-1]) * (lead[-1] == 1))).expand(count, *shape)

    for action in draw(st.lists(st.sampled_from(["write"] * 3 + ["edit", "empty"]), max_size=12)):
        count = draw(st.integers(1, 50))
        rows = {"x": values(count).to(dtype), "next_x": values(count).to(dtype)}
        for rb in (ours, plain):
            if action == "write":
                rb.extend(rows)
            elif action == "empty":
                rb.empty()
            elif some := min(count, len(rb)):
                rb[:some] = {"x": rows["x"][:some]}
        if len(plain):
            assert_same(stored(ours), stored(plain))


@pytest.mark.parametrize("compress", [None, ["pixels"]])
@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_rows_are_whole_though_writers_are_killed_and_paused(processes, compress):
    rb, choice = SharedReplayBuffer(200, dedup=DEDUP, compress=compress), random.Random(0)
    rb.extend(steps(0, 200))

    def write(batches):
        for rows in itertools.cycle(batches):
            rb.extend(rows, timeout=DEADLINE)

    def has_gone_round(goal):
        checked(rb.sample(16))
        assert len(checked(rb[:])) == 200
        return rb.write_count > goal

    steady = processes.start(write, steps(1, 600).split(20))
    for writer in range(2, 10):
        victim = processes.start(write, steps(writer, 600).split(writer - 1))
        goal = rb.write_count + choice.randrange(500, 2000)
        wait_for(lambda goal=goal: has_gone_round(goal))
        victim.pause()
        has_gone_round(0)
        victim.kill()
    assert steady.process.is_alive()

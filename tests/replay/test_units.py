"""Sample units and hindsight read only their anchor's own episode, and agree with TorchRL's."""

import itertools

import pytest
import torch
from tensordict import NonTensorStack
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import HERReplayBuffer, SampleUnit, Sequence, SubgoalTriplet
from torchrl.envs.transforms import MultiStepTransform

from tests.processes import DEADLINE
from tests.replay.episodes import (
    assert_drawn_in_proportion,
    before_each_read,
    beside_killed_writers,
    handles,
    interleave,
    observation,
    played,
    rollout,
)
from tests.replay.rows import assert_same
from trl_shared import NStep, SharedPrioritizedSampler, SharedReplayBuffer
from trl_shared.replay.units import expansion, sequences
from trl_shared.ring.errors import DeadSlot

LAST = 8  # step of an episode
BOUNDARIES = "pad", "stop", "include_reset"


def in_order():
    return SamplerWithoutReplacement(shuffle=False)


def assert_like_stock(unit, data, ndim=1):
    """On one writer's rows, after the ring has wrapped."""
    size, samples = data.numel() * 5 // 6, []
    for rb in (
        SharedReplayBuffer(size, ndim=ndim, sampler=in_order(), sample_unit=unit),
        TensorDictReplayBuffer(
            storage=LazyTensorStorage(size, ndim=ndim), sampler=in_order(), sample_unit=unit
        ),
    ):
        for part in data.split(6, -1):
            rb.extend(part.clone())
        rb.set_rng(torch.Generator().manual_seed(0))
        samples.append(rb.sample(size))
    assert_same(samples[0].exclude("index_generation"), samples[1])


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("options", [{}, {"burn_in": 2, "bootstrap": 1, "dilation": 2}], ids=str)
def test_sequences_are_torchrls(boundary, options):
    unit = Sequence(3, boundary, **options)
    assert_like_stock(unit, played(0, 0, 60))
    assert_like_stock(unit, rollout(0, 3, 0, 36, with_ids=False), ndim=2)


@pytest.mark.parametrize("discount", [None, 0.5])
def test_triplets_are_torchrls(discount):
    assert_like_stock(
        SubgoalTriplet(goal_discount=0.7, policy_goal_discount=discount), played(0, 0, 60)
    )


def windows(batch, size):
    assert torch.equal(batch["observation"], observation(batch["who"], batch["step"]))
    return batch.reshape(-1, size)


def check_sequences(batch, unit, newest=None):
    """`newest` is the last step so far of the episodes that are open, if the ring is not full."""
    batch = windows(batch, unit.burn_in + unit.length)
    assert torch.equal(batch["sequence_id"][:, 0], torch.arange(len(batch)))
    assert (batch["who"] == batch["who"][:, :1]).all(), "a sequence mixes episodes"
    wanted = batch["step"][:, unit.burn_in, None] + torch.arange(-unit.burn_in, unit.length)
    valid = batch["validity_mask"]
    assert torch.equal(batch["step"][valid], wanted[valid])
    if newest is not None:
        last = torch.where(batch["who"] % 10**5 == 4, newest, LAST)
        assert torch.equal(valid, (wanted >= 0) & (wanted <= last))


def test_sequences_of_interleaved_writers(make):
    rb = make(500, sample_unit=(unit := Sequence(4, burn_in=3)), batch_size=200)
    interleave(rb)
    for batch in (rb.sample(), *rb.batches(num_batches=1)):
        check_sequences(batch, unit, newest=3)
        anchors = batch.reshape(-1, 7)[:, 3]
        assert torch.equal(anchors["anchor_index"], anchors["index"])
        assert (anchors["step"] == 0).any(), "an episode's first steps are learnt too"
    assert rb.stats()["samples_returned"] == 2 * 200 * 7


def test_sequences_across_resets_stay_with_their_writer():
    rb = SharedReplayBuffer(500, sample_unit=Sequence(12, "include_reset"), batch_size=100)
    interleave(rb)
    batch = windows(rb.sample(), 12)
    times = batch["who"] * 9 + batch["step"]
    assert (times.diff() == batch["validity_mask"][:, 1:]).all()


def test_sequences_of_environments_that_share_flat_batches():
    rb = SharedReplayBuffer(500, sample_unit=(unit := Sequence(4)), batch_size=100)
    for step in rollout(0, 5, 0, 20).unbind(1):
        rb.extend(step)
    check_sequences(rb.sample(), unit)


def test_sequences_with_text_and_shared_frames():
    rb = SharedReplayBuffer(50, dedup=["pixels"], sample_unit=Sequence(3), batch_size=20)
    data = played(0, 0, 20).set("note", NonTensorStack(*map(str, range(20))))
    rb.extend(data.set("pixels", data["observation"].expand(20, 9)))
    batch = rb.sample()
    assert batch["note"] == list(map(str, batch["index"].tolist()))
    assert (batch["pixels"] == batch["observation"]).all()


def check_triplets(batch):
    batch = windows(batch, 4)
    assert (batch["who"] == batch["who"][:, :1]).all()
    assert torch.equal(batch["step"] - batch["step"][:, :1], batch["step_offset"])
    offsets = batch["step_offset"][batch["validity_mask"][:, 0]]
    assert (offsets[:, 1] < offsets[:, 2]).all()
    assert (offsets[:, 3] > 0).all()


def test_triplets_of_interleaved_writers(make):
    rb = make(500, sample_unit=SubgoalTriplet(), batch_size=200)
    interleave(rb)
    check_triplets(batch := rb.sample())
    assert batch["validity_mask"].all()


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("unit", [Sequence(3, burn_in=2), Sequence(4, "stop", dilation=2)])
def test_priorities_go_to_anchors_that_are_still_there(unit, ndim):
    data = rollout(0, 2, 0, 20) if ndim == 2 else played(0, 0, 40)
    sampler = SharedPrioritizedSampler(1, 1, 0)
    rb = SharedReplayBuffer(40, ndim=ndim, sampler=sampler, sample_unit=unit)
    rb.extend(data[..., :7].clone())
    rb.extend(data.clone())
    batch = rb.sample(1200)
    anchors = batch["anchor_index"] if ndim == 1 else batch["anchor_index"] @ torch.tensor([2, 1])
    errors = torch.where(batch["validity_mask"], (anchors + 1) / 100, 99)
    rb.extend(data[..., : 6 // ndim].clone())
    rb.update_tensordict_priority(batch.set("td_error", errors))

    expected = (torch.arange(40) + 1) / 100
    expected[7 * ndim : 7 * ndim + 6] = 1  # the new rows
    (plain := handles(rb, 1)[0])._sample_unit = None
    found = plain.sample(2000)
    cells = found["index"] if ndim == 1 else found["index"] @ torch.tensor([2, 1])
    assert torch.allclose(found["priority_weight"], expected.min() / expected[cells])
    assert rb.stats()["stale_priority_updates"] == 6


@pytest.mark.parametrize("n_steps", [1, 3, 12])
def test_n_step_gives_what_the_transform_stores(n_steps):
    data = played(0, 0, 60).set(("next", "terminated"), played(0, 0, 60)["next", "done"])
    data["next", "note"] = {"deep": data["step"] + 1}
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(99), transform=MultiStepTransform(n_steps, 0.9)
    )
    rb = SharedReplayBuffer(99, sampler=in_order(), sample_unit=NStep(n_steps, 0.9))
    for buffer in (stock, rb):
        buffer.extend(data.clone())
    ours, theirs = rb.sample(60).exclude("index_generation"), stock[:]
    assert len(ours) == max(54, 60 - n_steps + 1)
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        torch.testing.assert_close(ours[key][: len(theirs)], value, msg=str(key))


def check_returns(batch):
    assert torch.equal(batch["observation"], observation(batch["who"], batch["step"]))
    taken = (LAST + 1 - batch["step"]).clamp(max=3)
    assert torch.equal(batch["steps_to_next_obs"], taken)
    assert torch.equal(batch["next", "observation"], batch["observation"] + taken[:, None])
    rewards = (batch["observation"] + torch.arange(3)) % 7 * 0.5 ** torch.arange(3)
    total = (rewards * (torch.arange(3) < taken[:, None])).sum(1, keepdim=True)
    assert torch.allclose(batch["next", "reward"], total)


@pytest.mark.parametrize("sampler", [None, SharedPrioritizedSampler])
def test_n_step_draws_all_steps_that_have_their_successors(make, sampler):
    rb = make(500, sampler=sampler and sampler(), sample_unit=NStep(3, 0.5))
    interleave(rb, writers=2, count=13)
    check_returns(batch := rb.sample(4000))
    times = batch["who"] // 10**5 * 13 + batch["who"] % 10**5 * 9 + batch["step"]
    assert_drawn_in_proportion(times.bincount(minlength=26), torch.arange(26) % 13 < 11)


def test_n_step_waits_for_successors(processes):
    rb = SharedReplayBuffer(50, sample_unit=NStep(3, 0.5), batch_size=4)
    rb.extend(played(0, 0, 2))
    assert not rb.can_sample()
    with pytest.raises(RuntimeError, match="successors"):
        rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.05)
    processes.start(lambda: rb.extend(played(1, 8, 1)) is None)
    assert rb.sample(wait=True, timeout=DEADLINE)["step"].tolist() == [8] * 4


@pytest.mark.local_only("it is about a stock storage")
def test_n_step_on_a_stock_storage_says_what_to_use():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sample_unit=NStep(3, 0.5))
    rb.extend(played(0, 0, 9))
    with pytest.raises(TypeError, match="MultiStepTransform"):
        rb.sample(1)
    with pytest.raises(ValueError, match="n_steps"):
        NStep(0, 0.5)


def test_units_count_their_rows_under_a_rate_limit():
    rb = SharedReplayBuffer(50, sample_unit=Sequence(3), samples_per_insert=1, batch_size=2)
    rb.extend(played(0, 0, 10))
    rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.05)
    rb.extend(played(0, 10, 2))
    assert len(rb.sample(wait=True, timeout=DEADLINE)) == 6


class Pairs(SampleUnit):
    """A step and the one in the next slot."""

    def expand(self, index, info, storage):
        after = (index + 1).clamp(max=len(storage) - 1)
        return torch.stack([index, after], 1).flatten(), {
            "second": torch.arange(2 * len(index)) % 2
        }


class Uneven(SampleUnit):
    def expand(self, index, info, storage):
        return index[1:], info


def test_own_unit_works_while_its_result_is_right():
    rb = SharedReplayBuffer(500, sample_unit=Pairs(), batch_size=100)
    rb.extend(played(9, 0, 8))
    batch = windows(rb.sample(), 2)
    assert torch.equal(batch["step"][:, 1], (batch["step"][:, 0] + 1).clamp(max=7))
    assert batch["second"][0].tolist() == [0, 1]
    interleave(rb)
    with pytest.raises(TypeError, match=r"Pairs cannot be right.*interleaved"):
        rb.sample()
    rb._sample_unit = Uneven()
    with pytest.raises(TypeError, match=r"Uneven cannot be right.*cannot be checked"):
        rb.sample()


def reward_of(rows):
    return rows["desired_goal"] - rows["achieved_goal"]


def hindsight(size, **options):
    storage = SharedReplayBuffer(size).storage
    return HERReplayBuffer(reward_of, storage=storage, her_ratio=0.75, **options)


def goals_of(batch):
    """Each relabelled row's step, and its goal's."""
    count = len(batch) * 3 // 4
    assert torch.equal(batch["desired_goal"][count:], -batch["observation"][count:])
    some = batch[:count]
    assert torch.equal(some["next", "reward"], reward_of(some))
    return some["step"], (some["desired_goal"][:, 0] - 1000 * some["who"]).long()


@pytest.mark.parametrize(
    "sampler", [None, lambda: PrioritizedSampler(99, 1, 1), lambda: SliceSampler(slice_len=2)]
)
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_after_a_wrap_and_in_open_episodes(strategy, sampler):
    rb = hindsight(3 * 16, strategy=strategy, sampler=sampler and sampler())
    interleave(rb)  # leaves the last 3 steps of one episode, a whole one, and 4 steps of the next
    batch = rb.sample(8000)
    steps, goals = goals_of(batch)
    episodes = batch["who"][:6000] % 10**5
    first, last = (episodes == 2) * 6, torch.where(episodes == 4, 3, LAST)
    lowest = {"future": steps, "final": last, "episode": first}[strategy]
    assert ((lowest <= goals) & (goals <= last)).all()
    chosen = (episodes == 3) & (steps == 2)
    weights = torch.arange(9) >= {"future": 2, "final": 8, "episode": 0}[strategy]
    if strategy != "final":
        assert_drawn_in_proportion(goals[chosen].bincount(minlength=9), weights)
    rb.update_tensordict_priority(batch.set("td_error", torch.rand(8000)))
    assert torch.equal(rb["desired_goal"], -rb["observation"]), "the stored rows are unchanged"


def test_hindsight_with_random_goals():
    rb = hindsight(60, strategy="random")
    interleave(rb)
    goals = rb.sample(4000)["desired_goal"][:3000]
    assert_drawn_in_proportion((goals == rb["achieved_goal"].T).sum(0), torch.ones(60))


def test_hindsight_is_torchrls_on_one_writers_rows():
    stock = HERReplayBuffer(
        reward_of,
        storage=LazyTensorStorage(50),
        her_ratio=0.75,
        strategy="final",
        sampler=in_order(),
    )
    ours = hindsight(50, strategy="final", sampler=in_order())
    for rb in (stock, ours):
        data = played(0, 0, 40)
        rb.extend(data.set(("next", "desired_goal"), data["desired_goal"].clone()))
    assert_same(ours.sample(40).exclude("index_generation"), stock.sample(40))


def test_hindsight_names_a_missing_key():
    rb = hindsight(50, goal_key="target")
    rb.extend(played(0, 0, 9))
    with pytest.raises(KeyError, match="goal_key='target' is not present"):
        rb.sample(4)


def test_sequence_that_loses_a_step_after_it_is_located_is_drawn_anew(monkeypatch):
    rb = SharedReplayBuffer(18, sample_unit=Sequence(4, burn_in=2))
    rb.extend(played(0, 0, 18))
    later = [played(1, 0, 4)]
    before_each_read(monkeypatch, sequences, lambda: later and rb.extend(later.pop()))
    batch = windows(rb.sample(200), 6)
    assert not later
    assert (batch["who"] == batch["who"][:, :1]).all()


def test_unit_whose_steps_are_always_evicted_before_they_are_read_gives_up(monkeypatch):
    rb, attempts = SharedReplayBuffer(18, sample_unit=Sequence(4)), itertools.count()
    rb.extend(played(0, 0, 9))

    def evict():
        assert next(attempts) < 100, "it never gives up"
        raise DeadSlot()

    before_each_read(monkeypatch, sequences, evict)
    monkeypatch.setattr(expansion, "DEFAULT_TIMEOUT", 0)
    with pytest.raises(TimeoutError, match="use a larger buffer"):
        rb.sample(4)


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_every_unit_beside_writers_that_lap_the_ring_and_are_killed(processes):
    rb, unit = SharedReplayBuffer(300), Sequence(4, burn_in=2)
    units = unit, SubgoalTriplet(), NStep(3, 0.5)
    readers = [
        TensorDictReplayBuffer(storage=rb.storage, sample_unit=u, batch_size=64) for u in units
    ]
    her = HERReplayBuffer(reward_of, storage=rb.storage, her_ratio=0.75, batch_size=64)

    def check():
        batches = [reader.sample() for reader in readers]
        assert list(map(len, batches)) == [64 * 6, 64 * 4, 64]
        check_sequences(batches[0], unit)
        check_triplets(batches[1])
        check_returns(batches[2])
        steps, goals = goals_of(her.sample())
        assert ((steps <= goals) & (goals <= LAST)).all()

    beside_killed_writers(processes, rb, check)

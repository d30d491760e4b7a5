"""`PromptGroupSampler` draws whole groups, whoever wrote their members."""

import collections
import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.replay_buffers import PromptGroupSampler

import trl_shared
from tests.processes import DEADLINE, is_asleep_on_a_futex, shared_integers, wait_for
from tests.replay.episodes import assert_drawn_in_proportion, handles
from tests.replay.rollouts import ids_of, rollouts
from tests.warned import warns_once
from trl_shared import SharedReplayBuffer
from trl_shared.replay.samplers import group_queue
from trl_shared.replay.samplers.buckets import Buckets
from trl_shared.replay.samplers.offers import Chooser
from trl_shared.ring.errors import ShutDown

QUEUE = {"consume_after_n_samples": 1}


def members(*ids):
    """A row's group is its id's tens."""
    ids = torch.tensor(ids)
    reward = (ids * 37 % 101).float()[:, None]
    return TensorDict({"id": ids, "query": ids // 10, "next": {"reward": reward}}, ids.shape)


def groups_in(data, size):
    groups = data["id"].view(-1, size)
    assert (groups // 10 == groups[:, :1] // 10).all(), "a group mixes prompts"
    return groups.sort(1).values.tolist()


def pairs(**options):
    return PromptGroupSampler(samples_per_group=2, **options)


def test_every_way_to_a_buffer_finds_the_members_of_all_writers(make):
    rb = make(12, sampler=pairs(), batch_size=4)
    one, other = handles(rb, 2)
    one.extend(members(10, 20, 30))
    other.extend(members(31, 11, 40))
    for handle in (one, other):
        handle.flush()
    assert sorted(groups_in(rb.sample(), 2)) == [[10, 11], [30, 31]]


@pytest.mark.parametrize(
    "key_of",
    [
        lambda n: f"prompt {n}",
        lambda n: torch.tensor([7, n]),
        lambda n: torch.full((n,), 3),
        lambda n: n / 4,
    ],
    ids=["text", "tensor", "tokens", "float"],
)
def test_kinds_of_key(key_of):
    rb = SharedReplayBuffer(9, ragged=True, sampler=pairs(group_key="prompt"), batch_size=6)
    rb.extend(rollouts([10, 20, 31, 30, 11, 21], prompt=lambda number: key_of(number // 10)))
    assert len(ids_of(sample := rb.sample())) == 6
    assert sorted(groups_in(sample, 2)) == [[10, 11], [20, 21], [30, 31]]


@pytest.mark.local_only("it makes many buffers")
@settings(max_examples=40)
@given(
    st.sampled_from(["recency", "reward", "variance"]),
    st.integers(1, 3),
    st.permutations([10 * group + member for group in range(3) for member in range(8)]),
    st.integers(1, 7),
)
def test_strategies_choose_torchrls_members(strategy, size, ids, step):
    """Six rows at most are overwritten, so the groups may lack members, but all are there."""
    samplers = [PromptGroupSampler(num_groups=3, strategy=strategy) for _ in range(2)]
    stock = ReplayBuffer(storage=LazyTensorStorage(19), sampler=samplers[0])
    ours = SharedReplayBuffer(19, sampler=samplers[1])
    for part in members(*ids).split(step):
        for rb in (stock, ours):
            rb.extend(part.clone())
        ours.can_sample(3 * size)  # so that the index is built in steps
    found, expected = (sorted(groups_in(rb.sample(3 * size), size)) for rb in (ours, stock))
    assert found == expected


def test_groups_and_members_are_uniform():
    rb = SharedReplayBuffer(30, sampler=pairs(), batch_size=4)
    rb.extend(members(*(ids := [10, 11, 20, 21, 22, 23, *range(30, 38), 40])))
    counts = collections.Counter()
    for _ in range(400):
        first, second = groups_in(rb.sample(), 2)
        assert len({*first, *second}) == 4
        assert first[0] // 10 != second[0] // 10
        counts.update(first + second)
    assert_drawn_in_proportion([counts[n] for n in ids], [4] * 2 + [2] * 4 + [1] * 8 + [0])


def test_too_few_are_repeated_with_torchrls_warning():
    rb = SharedReplayBuffer(9, sampler=pairs(), batch_size=6)
    rb.extend(members(10, 20, 21))
    with warns_once("with replacement"):
        found = groups_in(rb.sample(), 2) + groups_in(rb.sample(), 2)
    assert set(map(tuple, found)) == {(10, 10), (20, 21)}


def test_index_follows_edits_and_emptying():
    rb = SharedReplayBuffer(9, sampler=pairs(), batch_size=2)
    (other,) = handles(rb, 1)
    rb.extend(members(10, 11, 20))
    assert groups_in(rb.sample(), 2) == [[10, 11]]
    other[0] = members(21)[0]
    assert groups_in(rb.sample(), 2) == [[20, 21]]
    other.empty()
    other.extend(members(30, 31))
    other.flush()
    assert groups_in(rb.sample(), 2) == [[30, 31]]


def test_rewards_that_a_scorer_adds_count():
    rb = SharedReplayBuffer(9, sampler=pairs(strategy="reward", reward_key="score"), batch_size=2)
    rb.extend(members(10, 11, 12))
    with pytest.raises(TypeError, match="reward_key='score'"):
        rb.sample()
    rb.set_at_("score", torch.tensor([5.0, 1, 3]), slice(3))
    assert groups_in(rb.sample(), 2) == [[10, 12]]


def test_refusals():
    rb = SharedReplayBuffer(9, sampler=pairs(group_key="prompt"))
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(2)
    rb.extend(members(10, 11))
    with pytest.raises(KeyError, match="group_key='prompt'"):
        rb.sample(2)
    with pytest.raises(ValueError, match="not divisible"):
        rb.sample(3)


@pytest.mark.parametrize("limit", [{}, QUEUE], ids=["replay", "queue"])
def test_learner_sleeps_until_enough_groups_are_whole(processes, limit):
    rb = SharedReplayBuffer(9, sampler=pairs(), batch_size=4, **limit)
    rb.extend(members(10, 11, 20, 30))
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.05)
    learner = processes.start(lambda: groups_in(rb.sample(wait=True, timeout=DEADLINE), 2))
    if rb.storage._rows.store.is_local:
        wait_for(lambda: is_asleep_on_a_futex(learner.pid))
    rb.extend(members(31))
    assert sorted(learner.result()) == [[10, 11], [30, 31]]


def test_group_replaced_after_its_choice_is_chosen_anew(monkeypatch):
    rb = SharedReplayBuffer(4, sampler=pairs(), batch_size=4)
    rb.extend(members(10, 20, 11, 21))
    read, writes = Chooser.read, iter([members(12)])

    def write_and_read(*arguments):
        rb.extend(next(writes, []))
        return read(*arguments)

    monkeypatch.setattr(Chooser, "read", write_and_read)
    assert sorted(groups_in(rb.sample(), 2)) == [[11, 12], [20, 21]]
    writes = iter([members(13, 30, 31)])
    assert sorted(groups_in(rb.sample(), 2)) == [[12, 13], [30, 31]]


@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_groups_are_whole_beside_writers_that_are_killed(processes):
    rb = SharedReplayBuffer(120, sampler=pairs(), batch_size=6)

    def write(member):
        for first in itertools.count(0, 30):
            rows = members(*(first + group + n for group in (0, 10, 20) for n in member))
            rb.extend(rows, timeout=DEADLINE)

    def has_written(goal):
        assert len({*itertools.chain(*groups_in(rb.sample(wait=True, timeout=DEADLINE), 2))}) == 6
        return rb.write_count > goal

    steady = processes.start(write, (0, 1))
    for number in range(2, 6):
        victim = processes.start(write, (number,))
        wait_for(functools.partial(has_written, rb.write_count + 1500))
        victim.kill()
    assert steady.process.is_alive()


def test_queue_gives_each_group_once_and_the_oldest_first():
    rb = SharedReplayBuffer(8, sampler=pairs(), batch_size=2, **QUEUE)
    (other,) = handles(rb, 1)
    rb.extend(members(10, 20, 30, 31, 21, 20))
    assert groups_in(rb.sample(), 2) == [[20, 21]]
    assert groups_in(other.sample(), 2) == [[30, 31]]
    assert len(rb) == 2
    with pytest.raises(RuntimeError, match="Fewer than 1 groups"):
        rb.sample()
    rb.extend(members(11, 22))
    assert groups_in(other.sample(4), 2) == [[10, 11], [20, 22]]
    rb.extend(members(*range(40, 48)), timeout=0)
    assert groups_in(rb.sample(8), 2) == [[40, 41], [42, 43], [44, 45], [46, 47]]


def test_queue_ends_with_its_last_whole_group():
    rb = SharedReplayBuffer(8, sampler=pairs(), batch_size=4, **QUEUE)
    rb.extend(members(10, 20, 30, 31, 21, 40, 41))
    rb.shutdown()
    assert [groups_in(found, 2) for found in rb] == [[[20, 21], [30, 31]], [[40, 41]]]


def test_unfinished_group_does_not_block_a_queue_for_ever(processes, monkeypatch):
    monkeypatch.setattr(group_queue, "PATIENCE", 0.05)
    rb = SharedReplayBuffer(5, sampler=pairs(), batch_size=2, **QUEUE)
    rb.extend(members(10, 20, 21, 30, 31))
    assert groups_in(rb.sample(4), 2) == [[20, 21], [30, 31]]
    writer = processes.start(lambda: rb.extend(members(40, 41), timeout=DEADLINE).tolist())
    with pytest.warns(RuntimeWarning, match="lack some of their 2 members are dropped"):
        assert groups_in(rb.sample(wait=True, timeout=DEADLINE), 2) == [[40, 41]]
    assert writer.result() == [0, 1]


def test_checkpoint_of_a_queue_knows_which_groups_are_gone(tmp_path):
    rb = SharedReplayBuffer(8, sampler=pairs(), batch_size=2, **QUEUE)
    rb.extend(members(10, 20, 21, 30, 31))
    assert groups_in(rb.sample(), 2) == [[20, 21]]
    rb.dumps(tmp_path / "saved")
    loaded = trl_shared.load(tmp_path / "saved", sampler=pairs())
    loaded.extend(members(11))
    assert (groups_in(loaded.sample(4), 2), len(loaded)) == ([[10, 11], [30, 31]], 0)


@pytest.mark.not_in_rpc_group("it kills forked learners")
def test_no_group_is_split_or_given_twice_among_learners_that_are_killed(processes):
    count, kills = 600, 3
    rb = SharedReplayBuffer(4000, sampler=PromptGroupSampler(num_groups=2), batch_size=6, **QUEUE)
    seen = np.frombuffer(shared_integers(count * (2 + kills)), np.int64).reshape(-1, count)

    def write(member):
        for first in range(0, count, 2):
            rb.extend(members(10 * first + member, 10 * first + 10 + member), timeout=DEADLINE)

    def learn(number):
        with contextlib.suppress(ShutDown):
            while True:
                for group in groups_in(rb.sample(wait=True, timeout=DEADLINE), 3):
                    assert len(set(group)) == 3
                    seen[number, group[0] // 10] += 1

    writers = [processes.start(write, member) for member in range(3)]
    learners = [processes.start(learn, number) for number in range(2)]
    for number in range(2, 2 + kills):
        victim = processes.start(learn, number)
        wait_for(lambda n=number: seen[n].any() or seen.sum() > count / 2)
        victim.kill()
    for writer in writers:
        writer.result()
    rb.shutdown()
    for learner in learners:
        learner.result()
    assert seen.sum(0).max() == 1
    assert seen.sum() >= count - 2 * kills  # each may have died with a batch


@pytest.mark.local_only("it has no buffer")
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4), min_size=1)), max_size=20))
def test_buckets_are_lists(calls):
    buckets, lists, serial = Buckets(), [[] for _ in range(5)], itertools.count()
    buckets.reserve(5)
    for kind, owners in calls:
        if not kind:
            buckets.append(np.array(owners), np.array(items := [next(serial) for _ in owners]))
            for owner, item in zip(owners, items, strict=True):
                lists[owner].append(item)
        elif gone := [
            (n, lists[n].pop(len(lists[n]) // 2 * (kind - 1))) for n in owners if lists[n]
        ]:
            owners, items = np.array(gone).T
            is_kept = functools.partial(np.isin, test_elements=items, invert=True)
            empty = buckets.remove(owners, is_kept if kind == 2 else None)
            assert set(empty) == {owner for owner in owners if not lists[owner]}
        assert [buckets.of(np.array([n])).tolist() for n in range(5)] == lists

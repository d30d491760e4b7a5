"""`sample(max_tokens=...)` fills a budget, and favours no length."""

import collections
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import RemoteTensorDictReplayBuffer, SamplerWithoutReplacement, SliceSampler
from torchrl.data.replay_buffers import PromptGroupSampler, Sampler, StalenessAwareSampler

from tests.processes import DEADLINE
from tests.replay.episodes import assert_drawn_in_proportion
from tests.replay.rollouts import ids_of, length_of, rollouts
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, attach

PADDED = {"ragged": True, "ragged_as": "padded"}


def of_lengths(lengths):
    return [
        {"id": number, "tokens": torch.full((length,), number), "policy_version": 0}
        for number, length in enumerate(lengths)
    ]


def tokens_in(data):
    return int(data["lengths", "tokens"].sum())


def test_every_way_to_a_buffer_fills_a_budget(make):
    rb = make(20, batch_size=2, **PADDED)
    if isinstance(rb, RemoteTensorDictReplayBuffer):
        pytest.skip("its own sample() passes on only TorchRL's keywords")
    rb.extend(rollouts(range(1, 11)))
    batches = [rb.sample(max_tokens=50) for _ in range(8)]
    for found, following in itertools.pairwise(batches):
        assert tokens_in(found) <= 50 < tokens_in(found) + length_of(ids_of(following)[0])


class InTurn(Sampler):
    turn = 0

    def sample(self, storage, batch_size):
        self.turn += batch_size
        return torch.arange(self.turn - batch_size, self.turn) % len(storage), {}

    _empty = dumps = loads = state_dict = load_state_dict = lambda *_: None


@pytest.mark.parametrize(
    "sampler", [lambda: None, SharedPrioritizedSampler, StalenessAwareSampler, InTurn]
)
def test_long_rows_come_as_often_as_short_ones(sampler):
    rb = SharedReplayBuffer(20, sampler=sampler(), **PADDED)
    rb.extend(of_lengths([1, 2, 3, 5, 10, 20, 30, 40] * 2))
    drawn = torch.cat([rb.sample(max_tokens=40)["id"] for _ in range(500)])
    assert_drawn_in_proportion((drawn % 8).bincount(), [1] * 8)


def test_priorities_keep_their_weights():
    rb = SharedReplayBuffer(4, sampler=SharedPrioritizedSampler(1, 1, 0), **PADDED)
    rb.extend(of_lengths([1, 2, 3]))
    rb.update_priority(torch.arange(3), torch.tensor([1.0, 2, 4]))
    sample = rb.sample(max_tokens=5000)
    assert_drawn_in_proportion(sample["id"].bincount(), [1, 2, 4])
    assert torch.allclose(sample["priority_weight"], 0.5 ** sample["id"])


@pytest.mark.parametrize("limit", [{}, {"consume_after_n_samples": 1}], ids=["replay", "queue"])
def test_groups_stay_whole(limit):
    sampler = PromptGroupSampler(samples_per_group=3)
    rb = SharedReplayBuffer(60, sampler=sampler, **limit, **PADDED)
    rb.extend(rollouts(torch.randperm(60).tolist(), query=lambda number: number // 3))
    for _ in range(4):
        sample = rb.sample(max_tokens=60, wait=True, timeout=DEADLINE)
        groups = torch.tensor(ids_of(sample)).view(-1, 3).sort(1).values
        assert (groups == groups[:, :1] // 3 * 3 + torch.arange(3)).all()
        assert 60 - 27 < tokens_in(sample) <= 60


def test_queue_keeps_its_order():
    rb = SharedReplayBuffer(9, consume_after_n_samples=1, **PADDED)
    rb.extend(of_lengths([4, 4, 4, 9, 1, 12, 2]))
    found = [rb.sample(max_tokens=10)["id"].tolist() for _ in range(3)]
    assert found == [[0, 1], [2], [3, 4]]
    with pytest.raises(ValueError, match="a row has 12 tokens, but max_tokens is 10"):
        rb.sample(max_tokens=10)
    assert (rb.sample(max_tokens=99)["id"].tolist(), len(rb)) == ([5, 6], 0)


_names = (f"ranks-{number}" for number in itertools.count())


def epoch_of_ranks(lengths, ranks, budget):
    """For each step, each rank's batch."""
    rb = SharedReplayBuffer(len(lengths), name=(name := next(_names)), ragged=True)
    rb.extend(of_lengths(lengths))
    options = {"world_size": ranks, "ragged_as": "padded"}
    learners = [
        attach(name, sampler=SamplerWithoutReplacement(), rank=rank, **options)
        for rank in range(ranks)
    ]
    steps = []
    while not (steps and learners[0].sampler.ran_out):
        steps.append([learner.sample(max_tokens=budget) for learner in learners])
        assert len({learner.sampler.ran_out for learner in learners}) == 1
        assert len(steps) <= len(lengths)
    return steps


@pytest.mark.local_only("it makes many buffers")
@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 20), min_size=3, max_size=30), st.integers(1, 3), st.integers(20, 60)
)
def test_ranks_cover_an_epoch_once(lengths, ranks, budget):
    batches = list(itertools.chain(*epoch_of_ranks(lengths, ranks, budget)))
    assert all(tokens_in(found) <= budget for found in batches)
    counts = collections.Counter(torch.cat([found["id"] for found in batches]).tolist())
    assert counts == collections.Counter(range(len(lengths)))


@pytest.mark.local_only("it makes many buffers")
def test_ranks_agree_on_many_empty_rows():
    batches = itertools.chain(*epoch_of_ranks([2] * 6 + [0] * 120, 2, 2))
    assert sorted(torch.cat([found["id"] for found in batches]).tolist()) == list(range(126))


def test_ranks_get_equally_many_tokens():
    lengths = torch.randint(20, 400, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    *steps, last = epoch_of_ranks(lengths, 3, 4000)
    for step in steps:
        assert min(map(tokens_in, step)) > 0.85 * 4000
    assert max(map(tokens_in, last)) - min(map(tokens_in, last)) < 400


def test_length_may_be_a_number_or_a_fixed_size():
    rb = SharedReplayBuffer(9)
    rb.extend({"tokens": torch.zeros(4, 10), "used": torch.full((4,), 4)})
    assert len(rb.sample(max_tokens=35)) == 3
    assert len(rb.sample(max_tokens=35, length_key="used")) == 8
    assert rb.stats()["samples_returned"] == 11


@pytest.mark.parametrize("ragged", [True, None])
def test_all_token_ids_count_and_only_the_steps_of_floats(ragged):
    rb = SharedReplayBuffer(9, ragged=ragged)
    rb.add({"tokens": torch.ones(1, 10, dtype=torch.int64), "embeddings": torch.ones(10, 4)})
    assert len(rb.sample(max_tokens=35)) == 3
    assert len(rb.sample(max_tokens=35, length_key="embeddings")) == 3


def test_carried_row_does_not_outlive_its_slot():
    rb = SharedReplayBuffer(4, **PADDED)
    rb.extend(rollouts([3, 14, 25, 36]))
    rb.sample(max_tokens=15)
    rb.extend(rollouts([47, 58, 69, 80]))
    assert set(ids_of(rb.sample(max_tokens=15))) <= {47, 58, 69, 80}


@pytest.mark.filterwarnings("ignore:.*heap_size")
def test_carried_row_may_be_evicted():
    rb = SharedReplayBuffer(64, heap_size=100_000, **PADDED)
    rb.extend(of_lengths([1000]))
    rb.sample(max_tokens=1500)
    for _ in range(20):
        rb.extend(of_lengths([900]))
    assert tokens_in(rb.sample(max_tokens=1500)) == 900


@pytest.mark.not_in_rpc_group("its writer is forked")
@pytest.mark.parametrize("is_queue", [True, False], ids=["queue", "epochs"])
def test_batch_has_rows_beside_a_writer_that_empties(processes, is_queue):
    options = (
        {"consume_after_n_samples": 1} if is_queue else {"sampler": SamplerWithoutReplacement()}
    )
    rb, rows = SharedReplayBuffer(16, **options, **PADDED), rollouts(range(1, 5))

    def write():
        while True:
            for _ in range(4):
                rb.extend(rows, timeout=DEADLINE)
            rb.empty()

    writer = processes.start(write)
    for _ in range(100):
        assert ids_of(rb.sample(max_tokens=20, wait=True, timeout=DEADLINE))
    writer.kill()


def test_refusals():
    (rb := SharedReplayBuffer(9, **PADDED)).extend(of_lengths([9]))
    with pytest.raises(ValueError, match="a row has 9 tokens, but max_tokens is 8"):
        rb.sample(max_tokens=8)
    with pytest.raises(ValueError, match="max_tokens"):
        rb.sample(max_tokens=0)
    with pytest.raises(KeyError, match="length_key='words'"):
        rb.sample(max_tokens=9, length_key="words")
    rb.set_sampler(SliceSampler(slice_len=1, traj_key="id"))
    with pytest.raises(TypeError, match="not slices"):
        rb.sample(max_tokens=9)
    assert rb.stats()["samples_returned"] == 0

"""Late columns that come in the middle of another call, or that its handle has not seen."""

import pickle

import pytest
import torch

from trl_shared import SharedPrioritizedSliceSampler, SharedReplayBuffer
from trl_shared.replay.shared_buffer import buffer_on
from trl_shared.ring.sharded.shard_set import join

pytestmark = pytest.mark.filterwarnings("ignore:adding ", "ignore:.*began with integers")


def holding(rows, size=16, **options):
    (rb := SharedReplayBuffer(size, **options)).extend(rows)
    return rb


def as_shards(parts, **options):
    """A handle that shares nothing with those of its parts."""
    stores = [pickle.loads(pickle.dumps(part.storage._rows.store)) for part in parts]
    return buffer_on(join(stores), **options)


def test_saving_shards_with_unrelated_keys_is_refused(processes):
    rb = as_shards([holding({"a": [1]}), holding({"b": [1]})])
    with pytest.raises(ValueError, match="write the same rows to all"):
        processes.call(rb.state_dict)


def test_priority_update_follows_a_shard_that_has_grown():
    parts = [holding({"episode": [0, 0, 0]}) for _ in range(2)]
    sampler = SharedPrioritizedSliceSampler(slice_len=2, max_priority_within_buffer=True)
    (rb := as_shards(parts, sampler=sampler)).sample(2)
    for part in parts:
        part.add({"episode": 0, "loc": 1.0})
    rb.add({"episode": 1})
    rb.update_priority(torch.tensor([0]), torch.tensor([2.0]))
    assert sampler.default_priority == 2

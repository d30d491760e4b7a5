"""A seeded state machine: the drop-in does what TorchRL's own private buffer does."""

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer, TensorDictRoundRobinWriter

from tests.replay.rows import assert_same, batch, counts_of
from trl_shared import SharedStorage

has_rows = precondition(lambda self: len(self.stock) > 0)


class BothBuffers(RuleBasedStateMachine):
    @initialize(slots=st.integers(1, 7), lanes=st.sampled_from([(), (2,), (3,)]))
    def make(self, slots, lanes):
        self.slots, self.lanes, self.next_id, self.samples = slots, lanes, 0, None
        self.ours, self.stock = self.both = [
            TensorDictReplayBuffer(
                storage=storage(slots * torch.Size(lanes).numel(), ndim=1 + len(lanes)),
                writer=TensorDictRoundRobinWriter(track_generations=True),
                generator=torch.Generator().manual_seed(0),
            )
            for storage in (SharedStorage, LazyTensorStorage)
        ]

    def fresh(self, *shape):
        first, self.next_id = self.next_id, self.next_id + torch.Size(shape).numel()
        return batch(torch.arange(first, self.next_id).reshape(shape))

    @rule(rows=st.integers(1, 7))
    def extend(self, rows):
        # With more rows than slots, which of two writes to a slot TorchRL keeps is undefined.
        data = self.fresh(*self.lanes, min(rows, self.slots))
        if data.shape[1:] == (1,):  # TorchRL fails to label one step of several lanes
            return
        assert_same(*(rb.extend(data.clone()) for rb in self.both))

    @precondition(lambda self: not self.lanes)  # TorchRL's own add() fails with ndim=2
    @rule()
    def add(self):
        data = self.fresh()
        assert_same(*(torch.as_tensor(rb.add(data.clone())) for rb in self.both))

    @rule(reset=st.booleans())
    def empty(self, reset):
        for rb in self.both:
            rb.empty(reset)

    @has_rows
    @rule(size=st.integers(1, 6))
    def sample(self, size):
        self.samples = [rb.sample(size) for rb in self.both]
        assert_same(*(data.exclude("index_generation") for data in self.samples))

    @has_rows
    @rule(start=st.integers(0, 6), step=st.integers(1, 3))
    def assign(self, start, step):
        size = self.stock.storage.shape[0]
        index = (*[slice(None)] * len(self.lanes), slice(start % size, size, step))
        data = self.fresh(*self.stock[index].shape)
        for rb in self.both:
            rb[index] = data.clone()

    @has_rows
    @rule(slot=st.integers(0, 6))
    def set_at(self, slot):
        value = self.fresh(*self.lanes)["observation"]
        for rb in self.both:
            rb.set_at_("observation", value, slot % rb.storage.shape[0])

    @precondition(lambda self: self.samples is not None)
    @rule(ages=st.lists(st.integers(0, 9), min_size=6, max_size=6), require_newer=st.booleans())
    def update_if_present(self, ages, require_newer):
        count = len(self.samples[0])
        arguments = {
            "patch": {("next", "observation"): self.fresh(count)["observation"]},
            "version_key": "id",
            "version": self.samples[0]["id"] + torch.tensor(ages[:count]) // 3 - 1,
            "require_newer": require_newer,
        }
        results = [
            rb.update_if_present(
                index=data["index"], generation=data["index_generation"], **arguments
            )
            for rb, data in zip(self.both, self.samples, strict=True)
        ]
        assert_same(*(result.to_tensordict() for result in results))

    @invariant()
    def agree(self):
        assert counts_of(self.ours) == self.stock.stats()
        assert self.ours.writer._cursor == self.stock.writer._cursor
        if len(self.stock):
            assert_same(self.ours[:], self.stock[:])


TestBothBuffers = BothBuffers.TestCase
TestBothBuffers.settings = settings(max_examples=120, stateful_step_count=25)

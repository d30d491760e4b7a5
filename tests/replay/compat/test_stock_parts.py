"""Each stock part works across processes, or says what to use instead."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torchrl.data import replay_buffers as stock
from torchrl.data.replay_buffers import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs.transforms import Compose, MultiStepTransform

from tests.conftest import ROOT
from tests.replay.rows import batch, ids_in
from trl_shared import SharedReplayBuffer, SharedStorage, SharedWriter, attach


class OwnPriorities(stock.PrioritizedSampler):
    pass


class OwnSlices(stock.SliceSampler):
    pass


class OwnQueue(stock.ConsumingSampler):
    pass


class FollowsWrites(stock.RandomSampler):
    def extend(self, index):
        self.last = index


class OwnWriter(stock.RoundRobinWriter):
    pass


class Counting(TensorDictReplayBuffer):
    calls = 0

    def extend(self, data):
        self.calls += 1
        return super().extend(data)


class Newest(stock.RandomSampler):
    def sample(self, storage, batch_size):
        return torch.arange(len(storage))[-batch_size:], {"weight": 0.5}


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": lambda: OwnPriorities(8, alpha=0.7, beta=0.5)},
        {"sampler": lambda: OwnSlices(num_slices=2)},
        {"sampler": OwnQueue},
        {"sampler": FollowsWrites},
        {"writer": OwnWriter},
    ],
)
def test_refused_parts(options):
    refusal = pytest.raises((NotImplementedError, TypeError), match=r"(use|store) ")
    with refusal:
        TensorDictReplayBuffer(storage=SharedStorage(8), **options)
    ((kind, part),) = options.items()
    with refusal:
        getattr(SharedReplayBuffer(8), f"set_{kind}")(part())


def test_ensemble_of_bare_storages_is_refused():
    storages = stock.StorageEnsemble(SharedStorage(8), SharedStorage(8))
    with pytest.raises(TypeError, match="give the members' buffers to a ReplayBufferEnsemble"):
        ReplayBuffer(
            storage=storages,
            sampler=stock.SamplerEnsemble(stock.RandomSampler(), stock.RandomSampler()),
        )


def test_guide_decides_on_every_stock_part():
    guide = (ROOT / "docs/torchrl.md").read_text()
    bases = stock.Sampler, stock.Writer, ReplayBuffer, stock.SampleUnit
    for name, value in vars(stock).items():
        if inspect.isclass(value) and issubclass(value, bases) and not inspect.isabstract(value):
            assert f"`{name}`" in guide


def test_takes_lazy_memmap_storages_keywords(tmp_path):
    parameters = inspect.signature(LazyMemmapStorage).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    for make in (SharedReplayBuffer, lambda *a, **k: ReplayBuffer(storage=SharedStorage(*a, **k))):
        with make(8, **keywords | {"scratch_dir": tmp_path / "new"}) as rb:
            rb.extend(batch([1]))
            assert list(tmp_path.glob("new/*/control"))
        assert not list(tmp_path.glob("new/*"))


def test_epochs_belong_to_each_process(processes):
    rb = SharedReplayBuffer(12, sampler=SamplerWithoutReplacement(), batch_size=4)
    rb.extend(batch(range(12)))

    def epoch():
        return [row for data in rb for row in ids_in(data)]

    begun = ids_in(rb.sample())
    first, second = processes.call(epoch), processes.call(epoch)
    assert sorted(first) == sorted(second) == sorted(begun + epoch()) == list(range(12))
    assert first != second

    rb.sample()
    processes.call(lambda: (rb.empty(), rb.extend(batch(range(20, 32)))))
    assert sorted(epoch()) == list(range(20, 32))


def test_users_sampler_that_keeps_no_state():
    rb = SharedReplayBuffer(8, sampler=Newest(), sample_unit=stock.Transition())
    rb.extend(batch([1, 2, 3]))
    data = rb.sample(2)
    assert (ids_in(data), data["weight"].tolist()) == ([2, 3], [0.5, 0.5])


def test_users_subclass_keeps_its_overrides():
    rb = Counting(storage=SharedStorage(8), batch_size=2)
    rb.extend(batch([1]))
    copies = [pickle.loads(pickle.dumps(each)) for each in (rb, rb.as_dataset())]
    for clone in (copies[0], copies[1].replay_buffer):
        clone.extend(batch([2]))
        assert isinstance(clone, Counting)
        assert clone.calls == 2
    assert ids_in(rb[:]) == [1, 2, 2]


@pytest.mark.parametrize("cls", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize(
    "options", [{"shared": True}, {"delayed_init": True}, {"compilable": True}]
)
def test_constructor_flags(cls, options, processes):
    rb = cls(storage=lambda: SharedStorage(8), batch_size=2, **options)
    rb.extend(batch([1]))
    processes.call(pickle.loads(pickle.dumps(rb)).extend, batch([2]))
    assert ids_in(rb[:]) == [1, 2]


@pytest.mark.parametrize("options", [{"delayed_init": True}, {"transform_factory": Compose}])
def test_delayed_buffer_is_shared_from_the_start(options):
    for storage in (SharedStorage(8), functools.partial(SharedStorage, 8)):
        rb = TensorDictReplayBuffer(storage=storage, **options)
        pickle.loads(pickle.dumps(rb)).extend({"id": [1]})
        assert len(rb) == 1
    assert not TensorDictReplayBuffer(storage=LazyTensorStorage(8), **options).initialized


def test_first_call_on_a_buffer_whose_storage_is_delayed_too():
    storage = SharedStorage(8)

    def delayed():
        hidden = iter([storage]).__next__  # a storage that is seen in a closure is not delayed
        rb = TensorDictReplayBuffer(storage=hidden, batch_size=2, delayed_init=True)
        assert not rb.initialized
        return rb

    delayed().add(batch(1))
    assert ids_in(delayed().sample()) == [1, 1]
    delayed()[0] = batch(2)
    assert ids_in(delayed()[:]) == [2]
    with pytest.raises(RuntimeError, match="went to a copy"):
        delayed().set_("id", torch.tensor([3]))


def test_plain_buffer_treats_index_as_data_and_labels_through_info():
    rb = ReplayBuffer(storage=SharedStorage(2), collate_fn=lambda data: data.to_dict())
    rb.extend(batch([1, 2, 3]).set("index", torch.tensor([7, 8, 9])))
    data, info = rb.sample(20, return_info=True)
    assert torch.equal(data["index"], data["id"] + 6)
    assert torch.equal(info["index_generation"] * 2 + info["index"] + 1, data["id"])


def test_storage_and_writer_on_their_own():
    storage, writer = SharedStorage(4), SharedWriter()
    storage.set(0, torch.tensor(1))
    storage.set(range(1, 3), torch.tensor([2, 3]))
    writer.register_storage(storage)
    writer.extend(torch.tensor([4, 5]))
    storage[1] = 6
    assert storage[:].tolist() == [5, 6, 3, 4]
    assert (3 in storage, 4 in storage, storage._last_cursor_index) == (True, False, 0)
    with pytest.raises(IndexError, match="int64"):
        writer.generations_of(torch.zeros(4, dtype=torch.bool))
    with pytest.raises(TypeError, match="SharedStorage"):
        writer.register_storage(LazyTensorStorage(4))
    assert (storage.cleanup(), storage.cleanup()) == (True, False)


def test_stock_writer_that_got_round_attach_overwrites_nothing():
    storage, rb = SharedStorage(4), ReplayBuffer(storage=LazyTensorStorage(4))
    ReplayBuffer(storage=storage).extend(torch.tensor([1, 2]))
    rb.set_storage(storage)
    rb.set_writer(stock.RoundRobinWriter())
    with pytest.raises(IndexError, match="shared cursor"):
        rb.extend(torch.tensor([3]))
    assert storage[:].tolist() == [1, 2]


def test_private_hooks_of_a_subclass_are_called():
    class Doubling(ReplayBuffer):
        def _extend(self, data, *, update_priority=True):
            return super()._extend(data * 2, update_priority=update_priority)

        def _add(self, data):
            return super()._add(data * 2)

        def __setstate__(self, state):
            super().__setstate__(state | {"restored": True})

    rb = Doubling(storage=SharedStorage(4))
    rb.extend(torch.tensor([1]))
    rb.add(torch.tensor(2))
    assert rb[:].tolist() == [2, 4]
    assert copy.deepcopy(rb).restored


def test_storage_subclass_whose_get_would_be_ignored_is_refused():
    class Zeroing(SharedStorage):
        def get(self, index):
            return super().get(index) * 0

    with pytest.raises(TypeError, match="use a transform"):
        ReplayBuffer(storage=Zeroing(4))


def test_copies_do_not_inherit_a_multi_step_transforms_tail(processes):
    def steps(first):
        data = batch(range(first, first + 5))
        data["next", "done"] = data["next", "terminated"] = torch.zeros(5, 1, dtype=torch.bool)
        return data.set(("next", "reward"), torch.ones(5, 1))

    rb = SharedReplayBuffer(40, transform=MultiStepTransform(3, 0.9))
    rb.extend(steps(0))
    processes.call(rb.extend, steps(100))
    pickle.loads(pickle.dumps(rb)).extend(steps(200))
    assert rb.storage["id"].tolist() == [0, 1, 100, 101, 200, 201]


def test_read_only_handle():
    SharedReplayBuffer(4, name="run").extend(batch([1]))
    rb = pickle.loads(pickle.dumps(attach("run", readonly=True)))
    writes = lambda: rb.add(batch(2)), lambda: rb.set_at_("id", 0, 0), rb.empty, rb.shutdown
    for write in writes:
        with pytest.raises(PermissionError, match="read-only"):
            write()
    assert ids_in(rb.sample(2)) == [1, 1]


def test_inside_torch_compile():
    rb = SharedReplayBuffer(4, batch_size=2)

    @torch.compile(backend="eager")
    def step(data):
        rb.extend(data)
        return rb.sample()

    for row in range(3):
        assert set(ids_in(step(batch([row] * 4)))) == {row}

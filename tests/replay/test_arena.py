"""Text and compressed columns."""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torch.utils.data import DataLoader
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement, tensordict_collate

import trl_shared
from tests.processes import DEADLINE, wait_for
from tests.replay.rows import assert_same, batch, ids_in
from tests.warned import warns_once
from trl_shared import (
    SharedPrioritizedSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
)
from trl_shared.ring import schema

pytestmark = pytest.mark.filterwarnings("ignore:.*filled its heap_size")

COMPRESS = ["observation", ("next", "observation")]
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def text_of(number):
    return f"{number}," * (1 + number % 50)


def rows(numbers):
    return {"id": list(numbers), "episode": [0] * len(numbers), "text": [*map(text_of, numbers)]}


def numbers_in(data):
    assert list(data["text"]) == list(map(text_of, data["id"].tolist()))
    return data["id"].tolist()


def test_any_plain_value_round_trips():
    rb = SharedReplayBuffer(8)
    rb.add({"value": "text"})

    @settings(max_examples=100)
    @given(PLAIN | st.binary() | st.just("\ud800"))
    def round_trip(value):
        index = rb.add(TensorDict(value=NonTensorData(value, batch_size=[])))
        found = rb[index].get("value").data
        assert (found, type(found)) == (value, type(value))

    round_trip()


@pytest.mark.parametrize(
    "data",
    [
        {"text": ["a", "bc"]},
        {"text": np.array(["a", "bc"])},
        {"text": np.array(["a", "bc"], object)},
        [{"text": "a"}, {"text": np.str_("bc")}],
        TensorDict(text=NonTensorStack("a", "bc"), batch_size=[2]),
        lazy_stack([TensorDict(text="a"), TensorDict(text="bc")]),
        [TensorDict(text="a"), TensorDict(text="bc")],
    ],
    ids=range(7),
)
def test_every_form_of_text_gives_the_same_rows(data):
    rb = SharedReplayBuffer(8)
    rb.extend(data)
    rb.extend(TensorDict(text="same", batch_size=[2]))
    assert list(rb["text"]) == list(rb[:]["text"]) == ["a", "bc", "same", "same"]
    assert (rb[1]["text"], rb[:0].batch_size) == ("bc", (0,))


@pytest.mark.parametrize("bad", [object(), {1, 2}, {"a": range(2)}], ids=range(3))
def test_what_would_not_come_back_the_same_is_refused(bad):
    rb = SharedReplayBuffer(8)
    with pytest.raises(TypeError, match="'text'"):
        rb.add(TensorDict(other=1, text=NonTensorData([bad], batch_size=[])))
    rb.extend(rows([1]))
    with pytest.raises(TypeError, match="'text'"):
        rb.extend(rows([2, 3]) | {"text": ["fine", bad]})
    with pytest.raises(ValueError, match="'text' has 0 batch dim"):
        rb.extend(rows([2, 3]) | {"text": "one for two rows"})
    assert numbers_in(rb[:]) == [1]


@pytest.mark.local_only("it builds its own storage")
def test_text_in_a_plain_buffer():
    rb = ReplayBuffer(storage=SharedStorage(8), batch_size=2)
    rb.extend([(b"\xff", {"note": "a"}), (b"", {"note": "b"})])
    assert rb[0] == (b"\xff", {"note": "a"})
    assert rb[[1]][1]["note"].tolist() == ["b"]


def test_text_and_compression_with_several_environments():
    rb = SharedReplayBuffer(12, ndim=2, compress=COMPRESS, batch_size=20)
    ids = torch.arange(8).reshape(2, 4)
    texts = NonTensorStack(*(NonTensorStack(*map(text_of, env)) for env in ids.tolist()))
    rb.extend(batch(ids).set("text", texts))
    assert rb[:]["text"] == texts.tolist()
    rb[1, 2] = batch(40).set("text", text_of(40))
    assert numbers_in(rb[1]) == ids_in(rb[1]) == [4, 5, 40, 7]
    assert numbers_in(sample := rb.sample()) == ids_in(sample)


def test_edits():
    rb = SharedReplayBuffer(8, compress=COMPRESS)
    rb.extend(batch(range(4)).update({"text": NonTensorStack(*"abcd")}))
    rb[[3, 0]] = batch([13, 10]).update({"text": NonTensorStack("D", "A")})
    rb.set_at_("text", {"any": ["value"]}, 1)
    result = rb.update_if_present(index=[2, 3], generation=[0, 7], patch={"text": ["C", "stale"]})
    assert (ids_in(rb[:]), result.updated_count) == ([10, 1, 2, 13], 1)
    assert rb["text"] == ["A", {"any": ["value"]}, "C", "D"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.complex128])
def test_compression_gives_the_same_bytes(dtype):
    data = TensorDict(x=(9 * torch.rand(5, 70)).to(dtype), none=torch.zeros(5, 0), batch_size=[5])
    rb = SharedReplayBuffer(8, compress=["x", "none"])
    rb.extend(data.clone())
    assert_same(rb[:].exclude("index"), data)


def test_compression_saves_memory_and_noise_evicts_nothing():
    rb = SharedReplayBuffer(100, compress=["pixels"])
    rb.extend({"pixels": torch.zeros(100, 10_000, dtype=torch.uint8)})
    assert rb.stats()["heap_bytes"] < 20_000
    for _ in range(10):
        rb.extend({"pixels": torch.randint(256, (70, 10_000), dtype=torch.uint8)})
    assert (len(rb), rb.stats()["evicted_rows"]) == (100, 0)
    assert rb.stats()["heap_bytes"] < 2_600_000


def test_bad_compress():
    with pytest.raises(TypeError, match="compress must list keys"):
        SharedStorage(8, compress=True)
    with pytest.warns(UserWarning, match=r"compress= names a key.*pixel"):
        SharedReplayBuffer(8, compress=["pixel"]).extend({"pixels": torch.zeros(2, 3)})
    rb = SharedReplayBuffer(8, compress=["pixel"], new_keys="error")
    with pytest.raises(KeyError, match=r"compress= names a key.*pixel"):
        rb.extend({"pixels": torch.zeros(2, 3)})
    rb.extend({"pixel": torch.zeros(2, 3)})


@pytest.mark.parametrize(
    "sampler",
    [None, SamplerWithoutReplacement, SharedPrioritizedSampler, lambda: SharedSliceSampler(5)],
)
def test_oldest_rows_go_when_the_heap_size_is_reached(sampler, tmp_path):
    rb = SharedReplayBuffer(100, heap_size=4096, sampler=sampler and sampler(), batch_size=20)
    for start in range(0, 400, 10):
        rb.extend(rows(range(start, start + 10)))
        stats, live = rb.stats(), range(start + 10 - len(rb), start + 10)
        assert sorted(numbers_in(rb[:])) == list(live)
        assert stats["evicted_rows"] == live.start
        assert stats["heap_bytes"] <= 4096 * 33 / 32
        assert set(numbers_in(rb.sample())) <= set(live)
    assert 20 < len(rb) < 60
    assert numbers_in(rb[[99]]) == [399]
    with pytest.raises(IndexError):
        rb[0]
    assert numbers_in(copy.deepcopy(rb)[:]) == numbers_in(rb[:])
    rb.dumps(tmp_path)
    assert numbers_in(trl_shared.load(tmp_path)[:]) == list(live)
    assert 399 in numbers_in(trl_shared.load(tmp_path, heap_size=1024)[:])


def test_edits_evict_nothing_while_the_live_values_fit():
    rb = SharedReplayBuffer(20, heap_size=4096, compress=["id"])
    rb.extend(rows(range(20)))
    for number in range(300):
        rb.set_at_("text", text_of(19), 19)
        if number % 10 == 0:
            rb["id"] = rb["id"]
    assert numbers_in(rb[:]) == list(range(20))
    assert rb.stats()["heap_bytes"] <= 4096 * 33 / 32


def test_slices_of_any_length_and_no_rows():
    sampler = SharedSliceSampler(4, strict_length=False)
    rb = SharedReplayBuffer(20, sampler=sampler, batch_size=8)
    rb.extend(rows(range(3)))
    assert numbers_in(rb.sample()) == [0, 1, 2] * 2
    assert rb[:0]["text"] == []


def test_batch_that_could_never_fit_changes_nothing():
    rb = SharedReplayBuffer(100, heap_size=4096)
    rb.extend(rows([1]))
    with pytest.raises(ValueError, match="larger heap_size"):
        rb.extend(rows(range(99)))
    assert numbers_in(rb[:]) == [1]


def test_queue_waits_for_its_heap_size_and_loses_nothing(processes):
    rb = SharedReplayBuffer(1000, heap_size=1024, consume_after_n_samples=1, batch_size=1)
    rb.extend(rows([*range(100, 120)]))
    with pytest.raises(TimeoutError):
        rb.extend(rows([*range(100, 120)]), timeout=0.05)
    writer = processes.start(lambda: [rb.extend(rows([n])) for n in range(120, 200)] and None)
    taken = [numbers_in(rb.sample(wait=True, timeout=DEADLINE))[0] for _ in range(100)]
    writer.result()
    assert (taken, rb.stats()["evicted_rows"]) == (list(range(100, 200)), 0)


def test_memory_is_used_again_as_rows_go():
    rb = SharedReplayBuffer(10)
    rb.extend({"text": ["a" * 1000] * 10})
    before = rb.stats()["memory_bytes"]
    for number in range(500):
        rb.add({"text": f"{number:1000}"})
        if number % 200 == 199:
            rb.empty()
            assert rb.stats()["heap_bytes"] == 0
    stats = rb.stats()
    assert (stats["heap_bytes"], len(rb)) == (10 * 1001, 10)
    assert stats["heap_bytes"] <= stats["heap_size"] <= 20_480
    assert stats["memory_bytes"] <= before + 8192


@pytest.mark.local_only("it takes a GiB, and the network adds nothing to it")
def test_nothing_is_evicted_without_a_heap_size():
    rb, value = SharedReplayBuffer(40), bytes(28 << 20)
    for _ in range(41):  # more than release 0.1 had room for
        rb.add({"value": value})
    assert (len(rb), rb.stats()["evicted_rows"], rb[0]["value"] == value) == (40, 0, True)


@pytest.mark.filterwarnings("error")
def test_eviction_warns_once():
    rb = SharedReplayBuffer(4, heap_size=4096)
    for _ in range(10):  # the ring's own wrapping is none
        rb.add({"text": "a" * 100})
    with warns_once("filled its heap_size.*oldest rows are evicted"):
        assert [rb.add({"text": "a" * 2000}) for _ in range(10)]
    assert len(rb) == 2


def test_edits_leave_bounded_memory_with_no_heap_size():
    rb = SharedReplayBuffer(50)
    texts = [f"{number:10000}" for number in range(50)]
    rb.extend({"text": texts})
    for number in range(600):
        rb.set_at_("text", texts[number % 7], number % 7)
    assert rb["text"] == texts
    assert rb.stats()["heap_size"] < 2_000_000  # of the 6.5 MB that were written


def test_edits_that_outgrow_the_heap_size_evict_only_the_oldest():
    rb = SharedReplayBuffer(20, heap_size=20_000)
    rb.extend({"id": list(range(20)), "text": ["a" * 500] * 20})
    rb[10:] = {"text": ["b" * 1700] * 10}
    assert rb["id"].tolist() == list(range(20 - len(rb), 20))
    assert len(rb) == 10 + (20_000 - 10 * 1701) // 501


def test_edits_keep_a_queue_within_its_heap_size():
    rb = SharedReplayBuffer(100, consume_after_n_samples=1, heap_size=1 << 20)
    rb.extend({"text": ["a" * 10_000] * 10})
    for _ in range(100):
        rb[:10] = {"text": ["b" * 10_000] * 10}
        assert rb.stats()["heap_bytes"] <= 1 << 20
    rb.extend({"text": ["c" * 90_000] * 10}, timeout=0)
    with pytest.raises(ValueError, match="do not fit the queue's heap_size"):
        rb[:10] = {"text": ["d" * 90_000] * 10}
    assert rb.sample(20)["text"] == ["b" * 10_000] * 10 + ["c" * 90_000] * 10


@pytest.mark.local_only("it shortens this process's pieces")
def test_text_is_cut_into_pieces_by_its_bytes(monkeypatch):
    monkeypatch.setattr(schema, "PIECE_BYTES", 20_000)
    rb, texts = SharedReplayBuffer(50), [f"{number:5000}" for number in range(120)]
    for some in (texts[:40], texts[40:]):
        rb.extend({"text": some})
    rb[:] = {"text": rb["text"]}
    assert sorted(rb["text"]) == texts[70:]
    folder = rb.storage._rows.store.folder
    assert (folder / "journal-0").stat().st_size < 40_000

    small = SharedReplayBuffer(50, heap_size=100_000)
    with pytest.raises(ValueError, match="larger heap_size"):
        small.extend({"text": texts[:40]})
    assert len(small) == 0


@pytest.mark.not_in_rpc_group("it forks a writer")
def test_whole_buffer_is_read_beside_a_writer_that_laps_it(processes):
    rb = SharedReplayBuffer(20_000, compress=["observation"])
    batches = batch(range(40_000), 100).split(1000)
    for rows in batches[20:]:
        rb.extend(rows)

    def write():
        for rows in itertools.cycle(batches):
            rb.extend(rows)

    processes.start(write)

    def reads_all():
        assert len(set(ids_in(rb[:]))) == 20_000
        return rb.write_count > 100_000

    wait_for(reads_all)


@pytest.mark.not_in_rpc_group("loader workers are forked")
def test_loaders():
    rb = SharedReplayBuffer(8, batch_size=4, compress=["id"])
    rb.extend(rows(range(8)))
    options = {"collate_fn": tensordict_collate, "multiprocessing_context": "fork"}
    loader = DataLoader(rb.as_dataset(num_batches=3), None, num_workers=1, **options)
    assert [len(numbers_in(data)) for data in (*loader, *rb.batches(num_batches=2))] == [4] * 5


@pytest.mark.parametrize("size", [40, 10_000], ids=["ring fills", "arena fills"])
@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_rows_are_whole_though_writers_are_killed_and_paused(processes, size):
    rb, choice = SharedReplayBuffer(size, heap_size=1 << 14, batch_size=16), random.Random(0)
    prioritized = copy.copy(rb)
    prioritized.set_sampler(SharedPrioritizedSampler())
    rb.extend(rows(range(8)))

    def write():
        for start in itertools.count(0, 5):
            index = rb.extend(rows(range(start, start + 5)))
            with contextlib.suppress(IndexError):
                rb[index[:1]] = rows([start + 7])

    def has_gone_round(goal):
        for data in (rb.sample(), prioritized.sample(), rb[:]):
            numbers_in(data)
        return rb.write_count > goal

    steady = processes.start(write)
    for _ in range(8):
        victim, goal = processes.start(write), rb.write_count + choice.randrange(200, 1000)
        wait_for(lambda goal=goal: has_gone_round(goal))
        victim.pause()
        has_gone_round(0)
        victim.kill()
    assert steady.process.is_alive()
    steady.kill()
    rb.extend(rows(range(8)))
    assert rb.stats()["heap_bytes"] <= 1 << 14


@pytest.mark.local_only("it looks at the files")
def test_memory_bytes_follow_every_file_that_another_process_adds_or_enlarges(processes):
    rb, sizes = SharedReplayBuffer(100), []
    store = rb.storage._rows.store
    for change in (
        lambda: None,
        lambda: rb.add({"x": np.zeros(2000)}),
        lambda: rb.extend({"x": np.zeros((50, 2000))}),
        lambda: rb.add({"x": np.zeros(2000), "late": 1.0}),
        lambda: rb.add({"x": np.zeros(2000), "text": "a"}),
        lambda: rb.add({"x": np.zeros(2000), "text": "a" * 100_000}),
        store.new_writer,
    ):
        processes.call(lambda change=change: change() is None)
        sizes.append(rb.stats()["memory_bytes"])
        files = [path for path in store.folder.rglob("*") if path.is_file()]
        assert rb.stats()["memory_bytes"] == sum(512 * path.stat().st_blocks for path in files)
    assert sizes == sorted(set(sizes))

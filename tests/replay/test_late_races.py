"""Late columns that come in the middle of another call, or that its handle has not seen."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchrl.data import TensorDictMaxValueWriter

from tests import interrupts
from tests.processes import DEADLINE
from tests.replay.test_late_columns import other_handle
from trl_shared import SharedPrioritizedSliceSampler, SharedReplayBuffer, SharedSliceSampler
from trl_shared.replay.shared_buffer import buffer_on
from trl_shared.ring.sharded.shard_set import join
from trl_shared.ring.streams import GivenStream
from trl_shared.rpc import connect, serve
from trl_shared.shm import reserve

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


@pytest.mark.parametrize("pipeline", [False, True])
def test_remote_batch_that_new_keys_made_too_large_can_be_written_again(monkeypatch, pipeline):
    monkeypatch.setattr("trl_shared.ring.schema.PIECE_BYTES", 4096)
    with serve(rb := holding({"id": [0]}, 1000), 0) as server:
        client = connect(server.address, transport="network", pipeline=pipeline, timeout=DEADLINE)
        client[0]
        connect(server.address, transport="network").add({"id": 1, "loc": np.ones(100)})

        def write():
            client.extend({"id": torch.arange(2, 100)})
            client.flush(DEADLINE)

        with pytest.raises(ValueError, match="write it again"):
            write()
        write()
    assert rb["id"].tolist() == list(range(100))


def test_resent_batch_that_is_in_already_is_not_refused_for_its_size(monkeypatch):
    monkeypatch.setattr("trl_shared.ring.schema.PIECE_BYTES", 4096)
    ring, ids = (rb := holding({"id": [0]}, 1000)).storage._rows.store, np.arange(1, 100)
    options = {"streams": GivenStream(1), "receipt": (ring.new_writer(), 1)}
    first = ring.append([ids.ctypes.data], ids.size, **options)
    rb.add({"id": 100, "loc": np.ones(100)})
    assert ring.append([ids.ctypes.data], ids.size, **options) == first
    assert rb["id"].tolist() == list(range(101))


@pytest.fixture
def at_each_point(monkeypatch):
    """Only within the named functions, as each point needs a buffer of its own."""

    def within(names, make, call, handler):
        monkeypatch.setattr(interrupts, "_is_ours", lambda frame: frame.f_code.co_name in names)
        made = [make()]
        for place in interrupts.at_each_point(
            lambda: call(made[0]), lambda: handler(made[0]), only_ours=True
        ):
            yield place, made[0]
            made[0] = make()

    return within


def test_slices_end_at_a_flag_that_their_handle_adds_during_the_draw(at_each_point):
    def make():
        rb = holding({"step": [0, 1], "episode": [0, 0]}, sampler=SharedSliceSampler(2))
        rb.sample(2)
        return rb

    def draw(rb):
        assert set(rb.sample(200)["step"][::2].tolist()) <= {0, 1, 3}

    def add_flag(rb):
        done = [[True], [False], [False]]
        rb.extend({"step": [2, 3, 4], "episode": [0, 0, 0], "next": {"done": done}})

    for _, rb in at_each_point({"_read", "_index_of", "draw_from"}, make, draw, add_flag):
        draw(rb)


def test_shard_keeps_its_ids_when_another_widens_them():
    parts = [holding({"step": [0, 1, 2, 3], "episode": [0, 0, 1, 1]}), SharedReplayBuffer(16)]
    (rb := as_shards(parts, sampler=SharedSliceSampler(2))).sample(2)
    parts[1].add({"step": 9, "episode": 2.5})
    rb.storage._rows.store.refresh()  # as in another thread, which has yet to replace the layout
    parts[1].empty()
    assert set(rb.sample(200)["step"][::2].tolist()) == {0, 2}


def test_first_write_goes_on_when_its_handle_gains_a_key_meanwhile(at_each_point):
    for place, rb in at_each_point(
        {"_columns_of", "layout_for", "layout"},
        lambda: SharedReplayBuffer(16, optional=["a", "b"]),
        lambda rb: rb.add({"id": 1, "a": 1.0}),
        lambda rb: rb.add({"id": 2, "b": 2.0}),
    ):
        rb.extend([{"id": 3}])
        assert [rb[key].sum() for key in ("id", "a", "b")] == [6, 1, 2], place


def test_thread_reads_a_late_key_while_another_installs_an_earlier_layout(monkeypatch):
    rb = holding({"id": [0]})
    writer, rows = other_handle(rb), rb.storage._rows
    is_building, may_go_on, build = threading.Event(), threading.Event(), rows._layout_from

    def build_in_turn(schema):
        if is_building.is_set():
            may_go_on.set()
            earlier.result(DEADLINE)
        else:
            is_building.set()
            assert may_go_on.wait(DEADLINE)
        return build(schema)

    monkeypatch.setattr(rows, "_layout_from", build_in_turn)
    with ThreadPoolExecutor() as pool:
        writer.add({"id": 1, "a": 1.0})
        earlier = pool.submit(rows.refresh)
        assert is_building.wait(DEADLINE)
        writer.add({"id": 2, "b": 2.0})
        assert rb["b"].tolist() == [0, 0, 2]


def test_shards_keep_their_columns_numbers_when_a_handler_adds_a_key(at_each_point):
    def make():
        parts = [holding({"id": [0]}) for _ in range(2)]
        (rb := as_shards(parts))[:]
        parts[1].add({"id": 1, "b": 1.0})
        return rb, parts[0]

    def add_and_read(made):
        made[1].add({"id": 2, "a": 2.0})
        made[0][:]

    points = at_each_point({"_merge", "_union"}, make, lambda made: made[0]["id"], add_and_read)
    for place, (rb, _) in points:
        rb.add({"id": 3, "a": 30.0, "b": 40.0})
        assert (rb["a"].sum(), rb["b"].sum()) == (32, 41), place


WRITES = {
    "extend": lambda rb, values: rb.extend({"id": torch.arange(16), "loc": values}),
    "edit": lambda rb, values: rb.set_("loc", values),
    "update_if_present": lambda rb, values: rb.update_if_present(
        index=range(16), generation=[0] * 16, patch={"loc": values}
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_remote", [False, True])
def test_write_with_no_room_for_its_journal_adds_no_key(monkeypatch, write, is_remote):
    """G7: the column alone would fit."""
    rb, values = holding({"id": torch.arange(16)}), torch.ones(16, 1 << 14)

    def used():
        files = rb.storage._rows.store.folder.rglob("*")
        return sum(file.stat().st_size for file in files)

    size = used() + values.nbytes * 3 // 2
    monkeypatch.setattr(reserve, "memory_limits", lambda _: [(size - used(), "memory", "add some")])
    with serve(rb, 0) as server, pytest.raises(OSError, match="needs"):
        WRITES[write](connect(server.address, transport="network") if is_remote else rb, values)
    assert "loc" not in rb[:]


def test_ranked_writer_sees_an_edit_that_zeroes_one_of_a_widened_keys_integers():
    rb = SharedReplayBuffer(3, writer=TensorDictMaxValueWriter(rank_key="score"))
    for score in (10, 20, 5.5, 1.0, 6.5):
        rb.add({"score": score})
    rb.set_at_("score", 0.0, 1)
    rb.add({"score": 3.0})
    assert rb[:]["score"].tolist() == [10, 3, 6.5]


def test_slices_see_an_edit_that_zeroes_one_of_a_widened_keys_integers():
    rb = SharedReplayBuffer(100, sampler=SharedSliceSampler(slice_len=4, end_key="done"))
    for step, done in enumerate([0, 0, 1, 0.0, 0.0, 0.0, 1.0]):
        rb.add({"done": done, "step": step})
    assert set(rb.sample(800)["step"][::4].tolist()) == {3}
    rb.set_at_("done", 0.0, 2)
    assert set(rb.sample(800)["step"][::4].tolist()) == {0, 1, 2, 3}

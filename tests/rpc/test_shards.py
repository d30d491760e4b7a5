"""Several buffers as one."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrl.data import SamplerWithoutReplacement

from tests.processes import DEADLINE
from tests.replay.episodes import assert_drawn_in_proportion, slices_in, steps
from tests.replay.rows import batch, ids_in
from tests.rpc.conftest import connect, serve
from tests.rpc.hosts import can_make_hosts, here
from trl_shared import SharedPrioritizedSampler, SharedPrioritizedSliceSampler, SharedSliceSampler

SHARDS = ["buffer0", "buffer1", "buffer2"]
SIZES = [10, 40, 600]
IDS = [range(3), range(0), range(3, 503)]
SLOTS = [0, 1, 2, *range(50, 550)]


@pytest.fixture
def hosts(cluster):
    return cluster(*SHARDS, "learner")


def fill(hosts, rows=batch, **options):
    """With very different numbers of rows, and none in the second."""
    for name, size, ids in zip(SHARDS, SIZES, IDS, strict=True):
        hosts.members[name](lambda s=size, i=ids: serve(s, **options) or here.rb.extend(rows(i)))


def test_each_rows_chance_and_weight_are_those_of_one_big_buffer(hosts):
    fill(hosts)
    priorities = torch.cat([torch.tensor([900.0, 0.1, 300]), torch.rand(500) + 0.5])

    def learn():
        connect(SHARDS, generator=torch.Generator().manual_seed(0))
        uniform = here.rb.sample(50_000)
        assert_drawn_in_proportion(uniform["id"].bincount(), torch.ones(503))
        assert_drawn_in_proportion(uniform["id"][:9000].bincount(), torch.ones(503))  # shuffled
        assert torch.equal(uniform["index"], torch.tensor(SLOTS)[uniform["id"]])

        here.rb.set_sampler(SharedPrioritizedSampler(0.9, 0.6))
        here.rb.update_tensordict_priority(uniform.set("td_error", priorities[uniform["id"]]))
        data, mass = here.rb.sample(100_000), priorities**0.9
        ids_in(data)
        assert_drawn_in_proportion(data["id"].bincount(), mass)
        torch.testing.assert_close(data["priority_weight"], (mass.min() / mass[data["id"]]) ** 0.6)
        return here.rb.stats()

    stats = hosts.learner(learn)
    counts = [stats[key] for key in ("size", "capacity", "sample_calls", "samples_returned")]
    assert counts == [503, 650, 2, 150_000]
    assert hosts.buffer2(lambda: here.rb.storage._rows.store.running_maximum()) == 900


def test_indices_and_edits_reach_their_shards(hosts):
    fill(hosts)

    def use():
        rb = connect(SHARDS, sampler=SamplerWithoutReplacement(shuffle=False)) and here.rb
        assert (ids_in(rb[:]), rb["index"].tolist()) == (list(range(503)), SLOTS)
        assert (ids_in(rb[2:5]), ids_in(rb[[50, 0, -1]]), ids_in(rb[51])) == (
            [2, 3, 4],
            [3, 0, 502],
            4,
        )
        for dead in (3, 10, [0, 550], 650, -504):
            with pytest.raises(IndexError):
                rb[dead]
        data = rb.sample(5)
        rb[[50, 1]] = batch([7, 8])
        rb.set_at_("observation", batch([8, 2, 7])["observation"][:, 0], (slice(1, 4), 0))
        patch = dict(batch(range(20, 25)).items(True, True))
        stale = data["index_generation"] + torch.tensor([1, 0, 0, 1, 0])
        result = rb.update_if_present(index=data["index"], generation=stale, patch=patch)
        return result.updated.tolist(), ids_in(rb[:6])

    assert hosts.learner(use) == ([False, True, True, False, True], [0, 21, 22, 7, 24, 5])


def test_writers_take_turns_and_stay_with_their_shard_or_take_the_local_one(hosts):
    for name in SHARDS:
        hosts.members[name](serve)

    def write():
        connect(SHARDS)
        writers = [pickle.loads(pickle.dumps(here.rb)) for _ in range(6)]
        turns = [
            [int(rb.add(steps(n, t))) // 100 for n, rb in enumerate(writers)] for t in range(3)
        ]
        for sampler in (SharedSliceSampler(3), SharedPrioritizedSliceSampler(slice_len=3)):
            here.rb.set_sampler(sampler)
            assert {who for who, *_ in slices_in(here.rb.sample(600))} == set(range(6))
        return turns

    assert hosts.learner(write) == [[0, 1, 2] * 2] * 3
    if can_make_hosts():
        near = hosts.buffer1(lambda: connect(SHARDS, transport="auto") and here.rb.add(steps(9, 0)))
        assert near // 100 == 1
        assert hosts.buffer1(lambda: len(here.rb.sample(50)["who"].unique())) > 2


def test_sharded_queue_gives_each_row_once(hosts):
    fill(hosts, consume_after_n_samples=1)

    def drain():
        connect(SHARDS, batch_size=7)
        taken = [row for data in here.rb for row in ids_in(data)]
        with pytest.raises(TimeoutError):
            here.rb.sample(wait=True, timeout=0.05)
        here.rb.shutdown()
        taken += [row for data in here.rb for row in ids_in(data)]
        with pytest.raises(RuntimeError, match="shut down"):
            here.rb.sample(wait=True)
        return sorted(taken)

    assert hosts.learner(drain) == list(range(503))


def test_lost_shard_stops_sampling_but_not_the_others_writers(hosts):
    fill(hosts)
    hosts.learner(lambda: connect(SHARDS) and here.rb.add(batch(503)))
    hosts.buffer2.kill()
    for call in (lambda: here.rb.sample(4), lambda: len(here.rb)):
        with pytest.raises(ConnectionError, match="'buffer2'"):
            hosts.learner(call)
    assert hosts.learner(lambda: here.rb.add(batch(504))) == 4
    rest = hosts.learner(lambda: connect(SHARDS[:2]) and set(ids_in(here.rb.sample(200))))
    assert rest == {0, 1, 2, 503, 504}


def test_shards_that_differ_are_refused(hosts):
    fill(hosts, rows=lambda ids: batch(ids, width=3 + (len(ids) > 3)))
    with pytest.raises(ValueError, match="other keys, shapes or dtypes"):
        hosts.learner(lambda: connect(SHARDS) and here.rb.sample(2))
    with pytest.raises(ValueError, match="list it once"):
        hosts.learner(connect, ["buffer0", "buffer0"])
    for options, message in (({"ndim": 2}, "ndim"), ({"min_size": 5}, "different limits")):
        hosts.buffer1(lambda options=options: serve(**options))
        with pytest.raises(ValueError, match=message):
            hosts.learner(connect, SHARDS)


def test_threads_whose_first_writes_race_share_a_shard_but_no_stream(hosts):
    for name in SHARDS:
        hosts.members[name](serve)

    def use():
        connect(SHARDS, sampler=SharedSliceSampler(4))
        together = threading.Barrier(2, timeout=DEADLINE)

        def write(who):
            for first in (0, 2, 4):
                together.wait()
                here.rb.extend(steps(who, [first, first + 1]))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(write, [1, 2]))
        return set(slices_in(here.rb.sample(800)))

    assert hosts.learner(use) == {(who, first, 4) for who in (1, 2) for first in range(3)}


def test_shards_may_gain_their_late_columns_in_any_order(hosts):
    for name, keys in zip(SHARDS, ("ab", "ba", ""), strict=True):
        rows = [{"id": 0}, *({"id": 1, key: float(ord(key))} for key in keys)]
        hosts.members[name](lambda rows=rows: serve() or list(map(here.rb.add, rows)))
    hosts.buffer2(lambda: here.rb.add({"id": 0.5}))

    def use():
        connect(SHARDS)
        here.rb["c"] = here.rb["a"] + here.rb["b"]
        data = torch.cat([here.rb[:], here.rb.sample(200).exclude("index_generation")])
        return set(zip(*(data[key].tolist() for key in ("id", "a", "b", "c")), strict=True))

    assert hosts.learner(use) == {(0, 0, 0, 0), (0.5, 0, 0, 0), (1, 97, 0, 97), (1, 0, 98, 98)}

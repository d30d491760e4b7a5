"""Every slice is consecutive steps of one episode, in `SliceSampler`'s layout."""

import collections
import itertools
import pickle
import time

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
)

from tests.processes import is_asleep_on_a_futex, shared_integers, wait_for
from tests.replay.episodes import assert_drawn_in_proportion, rollout, seen_in, slices_in, steps
from tests.replay.rows import assert_same
from trl_shared import (
    SharedPrioritizedSliceSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    SharedStorage,
)

SAMPLERS = [SharedSliceSampler, SharedPrioritizedSliceSampler]

# How a writer hands over a rollout of shape [envs, time]: (ndim, has ids, its batches).
FORMS = {
    "[T] by id": (1, True, lambda data: data.unbind(0)),
    "flattened by id": (1, True, lambda data: [data.reshape(-1)]),
    "one step of many by id": (1, True, lambda data: data.unbind(1)),
    "[envs, T] by id": (2, True, lambda data: [data]),
    "[envs, T] by flags": (2, False, lambda data: [data]),
    "[envs, 1] by flags": (2, False, lambda data: data.split(1, 1)),
    "[T] by flags": (1, False, lambda data: [data[0]]),
}


def make(size=100, ndim=1, cls=SharedSliceSampler, **options):
    return SharedReplayBuffer(size, ndim=ndim, sampler=cls(**{"slice_len": 3} | options))


def episode(who, count, first=0, **options):
    return steps(who, range(first, first + count), **options)


def starts(rb, size=1200):
    return {(who, first) for who, first, _ in slices_in(rb.sample(size))}


@pytest.mark.parametrize("cls", SAMPLERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_slice_there_is_and_no_other_however_writers_interleave(form, cls):
    ndim, has_ids, batches = FORMS[form]
    rb = make(99, ndim, cls, slice_len=5)
    writers = [pickle.loads(pickle.dumps(rb)) for _ in range(3)]
    for first in range(0, 45, 3):
        for number, writer in enumerate(writers):
            for data in batches(rollout(number, 3, first, 3, has_ids)):
                writer.extend(data)
        live = set(zip(rb["who"].flatten().tolist(), rb["step"].flatten().tolist(), strict=True))
        whole = {(who, s) for who, s in live if all((who, s + i) in live for i in range(5))}
        assert (seen_in(lambda: starts(rb, 4000), whole) if rb.can_sample(5) else set()) == whole
    assert whole


@pytest.mark.parametrize(("form", "cls"), [*zip(FORMS, itertools.cycle(SAMPLERS))])
@pytest.mark.not_in_rpc_group("it kills forked writers")
def test_beside_busy_writers_that_are_killed_mid_episode(form, cls, processes):
    ndim, has_ids, batches = FORMS[form]
    rb, rounds = make(300, ndim, cls, slice_len=4), shared_integers(6)

    def write(number):
        for first in itertools.count(0, 5):
            for data in batches(rollout(number, 3, first, 5, has_ids)):
                rb.extend(data)
            rounds[number] += 1

    def writers_drawn():
        return {who // 10**7 for who, *_ in slices_in(rb.sample(32, wait=True, timeout=60))}

    writers = [processes.start(write, 0)]
    for number in range(1, 6):
        writers.append(processes.start(write, number))
        wait_for(lambda number=number: rounds[number])
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            writers_drawn()
        wait_for(lambda number=number: number in writers_drawn())
        writers.pop(0).kill()


def test_slices_cross_the_end_of_the_ring_but_never_the_cursor():
    rb = make(8)
    rb.extend(episode(1, 11))
    assert starts(rb) == {(1, first) for first in range(3, 9)}
    assert [6, 7, 0] in rb.sample(300)["index"].view(-1, 3).tolist()


@pytest.mark.parametrize("ids", [None, 0])
def test_next_writer_does_not_continue_a_dead_ones_episode(ids, processes):
    rb = make()
    processes.call(rb.extend, episode(1, 2, ids=ids))
    processes.call(rb.extend, episode(2, 3, ids=ids))
    TensorDictReplayBuffer(storage=rb.storage).extend(episode(3, 2, ids=ids))
    rb.extend(episode(4, 2, ids=ids))
    rb.end_streams()
    rb.extend(episode(5, 2, ids=ids))
    assert starts(rb) == {(2, 0)}


def test_id_that_is_used_again_after_done_and_rows_added_one_by_one():
    rb = make()
    for row in torch.cat([episode(who, 3, last=2, ids=0) for who in (1, 2)]):
        rb.add(row)
    assert starts(rb) == {(1, 0), (2, 0)}


@pytest.mark.parametrize("sign", ["is_init", "step_count"])
def test_second_collector_on_one_handle_does_not_continue_the_firsts_episode(sign):
    rb = make()
    for data in (episode(1, 2, ids=0), episode(2, 2, ids=0), episode(2, 1, first=2, ids=0)):
        counts = {"step_count": data["step"], ("next", "step_count"): data["step"] + 1}
        rb.extend(data.update({"is_init": data["step"] == 0} if sign == "is_init" else counts))
    assert starts(rb) == {(2, 0)}


def test_ids_count_beside_an_end_key_and_a_change_of_key_counts_at_once():
    rb = make(end_key=("next", "done"))
    for step in range(3):
        rb.extend(steps([1, 2], step, ids=[0, 1]))
    assert starts(rb) == {(1, 0), (2, 0)}
    rb.sampler.traj_key = "step"
    assert not rb.can_sample(3)


OPTIONS = [
    {},
    {"num_slices": 2, "slice_len": None},
    {"traj_key": ("collector", "traj_ids"), "cache_values": True},
    {"end_key": ("next", "done")},
    {"end_keys": [("next", "truncated"), ("next", "done")]},
    {"truncated_key": None},
    {"truncated_key": "cut", "init_key": None},
    {"output_layout": "batch_time"},
    {"output_layout": "batch_time", "slice_end_key": "end", "time_dim_name": "t"},
    *(
        {"slice_len": 6, "strict_length": False} | more
        for more in ({}, {"pad_output": True}, {"output_layout": "batch_time"})
    ),
]


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("cls", [TensorDictReplayBuffer, ReplayBuffer])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.local_only("it builds its own storage")
def test_layout_and_markers_are_torchrls(options, ndim, cls):
    """There is one slice to draw, so the two must agree in every byte."""
    options = {"slice_len": 3} | options
    data = episode(1, 3, first=4, ids=9).set("is_init", torch.zeros(3, 1, dtype=torch.bool))
    samples = []
    for storage in (SharedStorage(8, ndim=ndim), LazyTensorStorage(8, ndim=ndim)):
        rb = cls(storage=storage, sampler=SliceSampler(**options))
        rb.extend(data.clone() if ndim == 1 else data[None].clone())
        samples.append(rb.sample(2 * (options["slice_len"] or 3), return_info=True))
    (ours, our_info), (theirs, their_info) = samples
    assert our_info.pop("index_generation").shape == ours.shape
    assert_same(ours.exclude("index_generation"), theirs)
    assert_same(our_info, their_info)
    assert ours.names == theirs.names


def test_markers_split_two_slices_of_one_episode_and_change_no_row():
    rb = make()
    rb.extend(episode(1, 9, ids=0).set("is_init", torch.arange(9) == 0))
    data = rb.sample(30)
    assert {length for *_, length in slices_in(data)} == {3}
    assert data["is_init"].tolist() == [True, False, False] * 10
    data["next", "truncated"].zero_()
    assert rb.sample(30)["next", "done"].flatten().tolist() == [False, False, True] * 10
    assert not rb["next", "done"].any()


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize(
    "options", [{}, {"strict_length": False}, {"span": True}, {"span": (1, 0)}, {"span": (0, 1)}]
)
@pytest.mark.local_only("it builds its own storage")
def test_episode_is_drawn_uniformly_then_a_place_in_it_as_in_torchrl(options):
    torch.manual_seed(0)
    counts = []
    for storage in (SharedStorage(30), LazyTensorStorage(30)):
        rb = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=3, **options))
        rb.extend(torch.cat([episode(size, size, ids=size) for size in (2, 3, 5, 12)]))
        counts.append(collections.Counter(slices_in(rb.sample(6000))))
    ours, theirs = counts
    assert ours.keys() == theirs.keys()
    places = collections.Counter(who for who, *_ in ours)
    assert_drawn_in_proportion(list(ours.values()), [1 / places[who] for who, *_ in ours])


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("options", [{}, {"strict_length": False}, {"span": (0, 1)}])
@pytest.mark.local_only("it builds its own storage")
def test_prioritized_slices_go_by_their_first_step_as_in_torchrl(options):
    torch.manual_seed(0)
    data = torch.cat([episode(size, size, ids=size) for size in (2, 3, 8)])
    data["td_error"] = errors = torch.rand(13) + 0.5
    weights = []
    for storage in (LazyTensorStorage(30), SharedStorage(30)):
        sampler = PrioritizedSliceSampler(30, 0.7, 0.5, slice_len=3, **options)
        rb = TensorDictReplayBuffer(storage=storage, sampler=sampler)
        rb.extend(data.clone())
        drawn = rb.sample(6000)
        firsts = drawn[drawn["next", "truncated"][:, 0].roll(1)]
        weights.append(
            torch.zeros(13).index_put((firsts["index"][:, 0],), firsts["priority_weight"])
        )
    assert type(sampler) is SharedPrioritizedSliceSampler
    torch.testing.assert_close(*weights)
    lengths = torch.tensor([length for *_, length in slices_in(drawn)])
    assert torch.equal(
        drawn["priority_weight"], firsts["priority_weight"].repeat_interleave(lengths)
    )
    counts = firsts["index"][:, 0].bincount(minlength=13)
    assert_drawn_in_proportion(counts, errors**0.7 * (weights[0] > 0))


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize("ndim", [1, 2])
def test_updates_from_slices_reach_another_process(ndim, layout, processes):
    rb = make(100, ndim, SharedPrioritizedSliceSampler, eps=0, output_layout=layout)
    rb.extend(episode(1, 9) if ndim == 1 else steps([[0], [1]], range(9)))

    def learn():
        data = rb.sample(1500)
        step = data["step"] if layout == "flat" else data["step"][:, :1].expand(-1, 3)
        rb.update_tensordict_priority(data.set("td_error", (step == 4) * data["who"]))

    processes.call(learn)
    data = rb.sample(30).reshape(-1)
    assert (data["who"].tolist(), data["step"].tolist()) == ([1] * 30, [4, 5, 6] * 10)


@pytest.mark.parametrize("options", [{"pad_output": True}, {"output_layout": "batch_time"}])
def test_errors_of_padding_are_ignored(options):
    settings = {"strict_length": False, "reduction": "mean", "alpha": 1, "beta": 1, "eps": 0}
    rb = make(cls=SharedPrioritizedSliceSampler, **settings | options)
    rb.extend(torch.cat([episode(1, 1, ids=1), episode(2, 1, ids=2)]))
    data = rb.sample(150)
    rb.update_tensordict_priority(
        data.set("td_error", data["collector", "mask"] * data["who"] * 1.0)
    )
    data = rb.sample(150)
    assert torch.equal(data["priority_weight"], 1 / data["who"])


def test_fragmented_splits_at_a_missing_step():
    rb = make(fragmented=True, step_key="step")
    rb.extend(steps(1, [0, 1, 2, 4, 5, 7, 8, 9], ids=0))
    assert starts(rb) == {(1, 0), (1, 7)}


def test_edit_of_the_flags_or_ids_moves_the_boundaries(processes):
    rb = make()
    rb.extend(episode(1, 7, ids=0))
    assert len(starts(rb)) == 5
    processes.call(lambda: rb.set_at_(("next", "done"), [True], 2) and None)
    assert starts(rb) == {(1, 0), (1, 3), (1, 4)}
    rb.set_at_(("collector", "traj_ids"), 5, 6)
    rb.set_at_(("next", "done"), [False], 2)
    assert starts(rb) == {(1, first) for first in range(4)}


def test_wait_lasts_until_an_episode_is_long_enough(processes):
    rb = make()
    learner = processes.start(lambda: slices_in(rb.sample(3, wait=True, timeout=60)))
    rb.extend(episode(1, 2))
    with pytest.raises(RuntimeError, match="sufficient length"):
        rb.sample(3)
    wait_for(lambda: is_asleep_on_a_futex(learner.pid))
    rb.extend(episode(1, 1, first=2))
    assert learner.result() == [(1, 0, 3)]


def test_subclass_that_overrides_sample_still_gets_whole_slices():
    class Overtaken(SharedSliceSampler):
        def sample(self, storage, batch_size):
            chosen = super().sample(storage, batch_size)
            if rb.write_count == 4:
                rb.extend(episode(2, 3, ids=2))
            return chosen

    rb = make(4, cls=Overtaken)
    rb.extend(episode(1, 4, ids=1))
    assert starts(rb, 30) == {(2, 0)}


@pytest.mark.local_only("it builds its own storage")
def test_rows_that_are_plain_dicts():
    rb = ReplayBuffer(storage=SharedStorage(9), sampler=SliceSampler(slice_len=2))
    rb.extend({"episode": torch.tensor([0, 1, 0]), "x": torch.arange(3)})
    assert rb.sample(4)["x"].tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize(
    ("options", "data", "error", "message"),
    [
        ({}, episode(1, 4).exclude("next"), KeyError, "traj_key or an end_key"),
        ({}, rollout(0, 2, 0, 4), ValueError, "ndim=2"),
        ({"fragmented": True}, episode(1, 4), KeyError, "traj_ids"),
        ({"fragmented": True}, episode(1, 4, ids=0), KeyError, "step_count"),
        ({"slice_len": 2}, episode(1, 4), RuntimeError, "divisible"),
        ({"size": 2}, episode(1, 4), RuntimeError, "larger buffer"),
        ({"span": 3}, episode(1, 4), ValueError, "span"),
    ],
)
def test_bad_settings_say_what_to_do(options, data, error, message):
    def use():
        rb = make(**options)
        rb.extend(data)
        rb.sample(3)

    with pytest.raises(error, match=message):
        use()


@pytest.mark.local_only("it makes no buffer")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slice_len": 0}, ValueError, "slice_len"),
        ({"num_slices": 1}, TypeError, "not both"),
        ({"ends": torch.ones(4).bool(), "cache_values": True}, ValueError, "end_key"),
    ],
)
def test_settings_that_suit_no_buffer_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        SharedSliceSampler(**{"slice_len": 3} | options)


def test_missing_traj_key_falls_back_to_flags_with_a_warning():
    rb = make(traj_key="epsiode")
    rb.extend(episode(1, 3))
    with pytest.warns(UserWarning, match="no traj_key"):
        assert starts(rb) == {(1, 0)}

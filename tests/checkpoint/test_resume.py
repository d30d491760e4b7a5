"""Runs that stop and go on: `resume_from`, `exclusive`, and the sampler that `load` brings back."""

import os
import shutil
import signal
import warnings

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

from tests.processes import DEADLINE, is_stopped, shared_integers, wait_for
from tests.replay.episodes import steps
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage, attach, load
from trl_shared.replay.persistence import opening


def drop_in(size, batch_size=None, generator=None, **options):
    storage = SharedStorage(size, **options)
    return TensorDictReplayBuffer(storage=storage, batch_size=batch_size, generator=generator)


@pytest.fixture(params=[SharedReplayBuffer, drop_in])
def build(request):
    return request.param


@pytest.fixture(params=["name", "path"])
def place(request, tmp_path):
    return {"name": "run"} if request.param == "name" else {"path": tmp_path / "buffer"}


@pytest.fixture
def saved(tmp_path):
    with SharedReplayBuffer(8) as rb:
        rb.extend(batch(range(5)))
        rb.dumps(tmp_path / "saved")
    return tmp_path / "saved"


def test_live_buffer_comes_before_the_checkpoint(build, place, saved):
    with build(8, **place, resume_from=saved) as rb:
        assert ids_in(rb[:]) == [0, 1, 2, 3, 4]
        rb.add(batch(5))
    assert ids_in(build(8, **place, resume_from=saved)[:]) == [0, 1, 2, 3, 4, 5]


def test_unnamed_buffer_resumes_too(build, saved):
    assert ids_in(build(3, resume_from=str(saved))[:]) == [2, 3, 4]


@pytest.mark.parametrize("there", [None, "model.pt", ".storage.trl_shared-new-0"])
def test_first_run_starts_empty(build, place, tmp_path, there):
    if there:
        (tmp_path / "saved" / there).mkdir(parents=True)
    rb = build(8, **place, resume_from=tmp_path / "saved")
    assert (len(rb), rb.add(batch(1))) == (0, 0)


DAMAGE = {
    "cut short": lambda saved: os.truncate(saved / "storage/id.memmap", 8),
    "no manifest": lambda saved: (saved / "storage/trl_shared.json").unlink(),
    "purged": lambda saved: [f.unlink() for f in list(saved.rglob("*")) if f.is_file()],
    "a file": lambda saved: (shutil.rmtree(saved), saved.touch()),
    "a dead link": lambda saved: (shutil.rmtree(saved), saved.symlink_to("unmounted")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_checkpoint_is_never_an_empty_start(build, place, saved, shared_dir, damage):
    DAMAGE[damage](saved)
    with pytest.raises(OSError, match="saved"):
        build(8, **place, resume_from=saved)
    with pytest.raises(FileNotFoundError):
        attach(**place)
    assert not os.listdir(shared_dir)


def test_shut_down_buffer_is_writable_again_once_nobody_holds_it(build, place, saved):
    last_run = build(8, **place, resume_from=saved)
    last_run.add(batch(5))
    last_run.shutdown()
    with pytest.raises(RuntimeError, match="still open"):
        build(8, **place, resume_from=saved)
    last_run.close()
    with build(8, **place) as late, pytest.raises(RuntimeError, match="resume_from="):
        late.add(batch(9))
    (rb := build(8, **place, resume_from=saved)).add(batch(6))
    assert (rb.is_alive, ids_in(rb[:])) == (True, list(range(7)))


def test_racing_processes_all_reopen_it(place, saved, processes):
    with SharedReplayBuffer(16, **place, resume_from=saved) as last_run:
        last_run.shutdown()

    def resume(row):
        rb = SharedReplayBuffer(16, **place, resume_from=saved)
        rb.add(batch(row))
        wait_for(lambda: len(rb) == 11, 10)

    for racer in [processes.start(resume, row) for row in range(5, 11)]:
        racer.result()
    assert sorted(ids_in(attach(**place)[:])) == list(range(11))


@pytest.mark.parametrize("fate", ["resume", "kill"])
def test_others_wait_for_the_one_load(place, saved, processes, monkeypatch, fate):
    loads, fill = shared_integers(1), opening.fill_new_ring

    def fill_and_stop_the_first(*arguments):
        fill(*arguments)
        loads[0] += 1
        if loads[0] == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    def open_buffer(**options):
        return len(SharedReplayBuffer(8, **place, **options))

    monkeypatch.setattr(opening, "fill_new_ring", fill_and_stop_the_first)
    loader = processes.start(lambda: open_buffer(resume_from=saved))
    wait_for(lambda: is_stopped(loader.pid))
    with pytest.raises(FileNotFoundError):
        attach(**place)
    for options in ({"resume_from": saved}, {}):
        with pytest.raises(TimeoutError, match="still loading this buffer"):
            open_buffer(**options, timeout=0.05)

    others = [processes.start(lambda: open_buffer(resume_from=saved)) for _ in range(3)]
    getattr(loader, fate)()
    assert [other.result() for other in others] == [5] * 3
    assert loads[0] == (1 if fate == "resume" else 2)
    if "path" in place and fate == "kill":
        assert os.listdir(place["path"]) == ["trl_shared-buffer"]


def test_resumed_run_draws_what_the_saved_one_would(build, tmp_path):
    def start():
        generator = torch.Generator().manual_seed(0)
        return build(100, batch_size=8, generator=generator, resume_from=tmp_path)

    (first := start()).extend(batch(range(100)))
    first.sample()
    first.dumps(tmp_path)
    assert ids_in(start().sample()) == ids_in(first.sample())


def test_queue_resumes_with_the_rows_that_were_waiting(tmp_path):
    def start():
        storage = SharedStorage(8, resume_from=tmp_path)
        return TensorDictReplayBuffer(storage=storage, consume_after_n_samples=1)

    (first := start()).extend(batch(range(5)))
    first.sample(2)
    first.dumps(tmp_path)
    assert ids_in(start().sample(3)) == [2, 3, 4]


def test_exclusive_refuses_a_taken_place_and_changes_nothing(build, place, saved):
    (first := build(8, **place, exclusive=True)).add(batch(1))
    for options in ({}, {"resume_from": saved}):
        with pytest.raises(FileExistsError, match="another job"):
            build(9, **place, exclusive=True, **options)
    assert ids_in(attach(**place)[:]) == ids_in(first[:]) == [1]


def test_one_of_several_exclusive_makers_wins(place, processes):
    def make():
        try:
            return SharedReplayBuffer(8, **place, exclusive=True).is_alive
        except FileExistsError:
            return False

    assert sum(maker.result() for maker in [processes.start(make) for _ in range(6)]) == 1


def test_killed_load_leaves_no_buffer(saved, processes, monkeypatch):
    fill = opening.fill_new_ring
    monkeypatch.setattr(opening, "fill_new_ring", lambda *a: (fill(*a), os._exit(1)))
    processes.start(load, saved, "run").process.join(DEADLINE)
    with pytest.raises(FileNotFoundError):
        attach("run")


SAMPLERS = {
    "uniform": RandomSampler,
    "epochs": lambda: SamplerWithoutReplacement(drop_last=True, shuffle=False),
    "priorities": lambda: PrioritizedSampler(50, 0.3, 0.9, 0.1, torch.float64, "mean"),
    "slices by flags": lambda: SliceSampler(slice_len=4, end_key=("next", "done"), span=(1, True)),
    "padded slices": lambda: SliceSampler(num_slices=1, strict_length=False, pad_output=True),
    "prioritized slices": lambda: PrioritizedSliceSampler(50, 0.4, 1, slice_len=2),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_load_brings_back_the_sampler(tmp_path, sampler):
    generator = torch.Generator().manual_seed(0)
    rb = SharedReplayBuffer(50, sampler=SAMPLERS[sampler](), batch_size=8, generator=generator)
    rb.extend(steps(1, range(20), last=19).set("td_error", torch.rand(20)))
    rb.sample()
    rb.dumps(tmp_path)
    loaded = load(tmp_path)
    assert type(loaded.sampler) is type(rb.sampler)
    for _ in range(3):
        assert_same(loaded.sample(), rb.sample())
    assert type(load(tmp_path, sampler=RandomSampler()).sampler) is RandomSampler


@pytest.mark.parametrize("sampler", ["epochs", "priorities"])
def test_load_brings_back_a_stock_buffers_sampler(tmp_path, sampler):
    storage = LazyTensorStorage(50)
    theirs = SAMPLERS[sampler]() if sampler == "epochs" else PrioritizedSampler(50, 0.3, 0.9)
    stock = TensorDictReplayBuffer(storage=storage, sampler=theirs, batch_size=2)
    stock.extend(batch(range(5)))
    stock.sample()
    stock.dumps(tmp_path)
    found = load(tmp_path).sampler
    assert found.drop_last if sampler == "epochs" else (found.alpha, found.beta) == (0.3, 0.9)


def test_load_warns_of_a_sampler_that_it_cannot_build(tmp_path):
    class Mine(SharedPrioritizedSampler):
        pass

    (rb := SharedReplayBuffer(8, sampler=Mine(alpha=0.2))).add(batch(1))
    rb.dumps(tmp_path)
    with pytest.warns(UserWarning, match=r"saved with a Mine.*pass sampler="):
        assert load(tmp_path).sampler.alpha == 0.2


@pytest.mark.parametrize("call", ["update_tensordict_priority", "update_priority"])
def test_handle_that_updates_priorities_but_samples_uniformly_is_warned_once(call):
    def warnings_of(rb):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                data = rb.sample(2).set("td_error", torch.ones(2))
                arguments = [data] if "tensordict" in call else [data["index"], data["td_error"]]
                getattr(rb, call)(*arguments)
        return [text for warning in caught if "this handle" in (text := str(warning.message))]

    (uniform := SharedReplayBuffer(8, name="run")).extend(batch(range(4)))
    assert warnings_of(uniform) == []  # nobody uses priorities yet
    assert warnings_of(attach("run", sampler=SharedPrioritizedSampler())) == []
    (message,) = warnings_of(uniform)
    assert "sampler=SharedPrioritizedSampler()" in message

"""`SharedDataset`."""

import functools
import json
import os
import pickle
import time
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict
from torch.utils.data import DataLoader
from torchrl.data import tensordict_collate

import trl_shared
from tests.processes import DEADLINE, shared_integers, wait_for
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedDataset

ROWS = batch(range(20))


@pytest.fixture(params=["name", "path"])
def place(request, tmp_path):
    return {"name": "starts"} if request.param == "name" else {"path": tmp_path / "a b" / "starts"}


@pytest.mark.parametrize("source", ["tensordict", "arrays", "folder", "function", "view"])
def test_every_source_gives_the_same_rows(source, place, tmp_path, shared_dir):
    data = {
        "tensordict": lambda: ROWS,
        "arrays": ROWS.numpy,
        "folder": lambda: ROWS.memmap(tmp_path / "saved").saved_path,
        "function": lambda: ROWS.clone,
        "view": lambda: batch(np.arange(40) // 2)[::2],
    }[source]()
    SharedDataset.create(data, **place).close()
    dataset = SharedDataset.open(**place)
    assert_same(dataset[:], ROWS)
    dataset.unlink()
    assert not [*shared_dir.iterdir(), *tmp_path.glob("a b/*")]
    with pytest.raises(FileNotFoundError, match="dataset"):
        SharedDataset.open(**place, timeout=0.01)


def test_indexing_is_a_tensordicts():
    dataset, slots = SharedDataset.create(ROWS), st.integers(-20, 19)
    masks = st.lists(st.booleans(), min_size=20, max_size=20).map(torch.tensor)
    keys = st.sampled_from(["id", "next", ("next", "done")])

    @given(slots | slots.map(np.int32) | st.lists(slots, min_size=1) | masks | keys)
    def agree(index):
        assert_same(dataset[index], ROWS[index])

    agree()
    assert ids_in(dataset[::-7]) == [19, 12, 5]
    assert [ids_in(row) for row in dataset] == [*range(20)]
    for bad in (20, -21, [0, 20], 1.5, (0, 0)):
        with pytest.raises(IndexError):
            dataset[bad]


def test_odd_columns_round_trip(place):
    columns = {"../a": torch.rand(3, 2).bfloat16(), "index": torch.arange(3), "é": torch.ones(3, 0)}
    data = TensorDict(columns | {"steps": batch([[1, 2]] * 3)}, [3])
    assert_same(SharedDataset.create(data, **place)[:], data)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("collate", [None, tensordict_collate])
def test_in_a_data_loader(collate):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": DEADLINE}
    loader = DataLoader(SharedDataset.create(ROWS), 8, True, collate_fn=collate, **options)
    assert sorted(row for rows in loader for row in ids_in(rows)) == [*range(20)]


def test_nobody_can_alter_it(tmp_path):
    source = ROWS.clone()
    saved = source.memmap(tmp_path / "saved").saved_path
    for dataset in (SharedDataset.create(source), SharedDataset.open(path=saved)):
        source.zero_()
        for index in (0, slice(None), "next"):
            dataset[index].zero_()
        with pytest.raises(TypeError, match="read-only"):
            dataset[0] = ROWS[1]
        assert ids_in(pickle.loads(pickle.dumps(dataset))[:]) == [*range(20)]
    with pytest.raises(ValueError, match="remove it yourself"):
        dataset.unlink()


def test_samples_cover_the_rows_and_differ_between_processes(processes):
    dataset = SharedDataset.create(ROWS)

    def draw(**options):
        torch.manual_seed(0)
        return tuple(ids_in(dataset.sample(500, **options)))

    assert set(draw()) == set(range(20))
    assert len({draw(), draw(), processes.call(draw), processes.call(draw)}) == 3
    assert processes.call(lambda: draw(generator=torch.Generator().manual_seed(0))) == draw()


def test_fifty_workers_load_it_once_though_loaders_die_and_fail(processes, place):
    calls, orphan = shared_integers(1), shared_integers(1)

    def load():
        calls[0] += 1
        time.sleep(0.1)
        if calls[0] == 1:
            if not (child := os.fork()):  # as a pool of readers would outlive it
                wait_for(lambda: orphan[0] < 0, 2 * DEADLINE)
            orphan[0] = child
            os._exit(0)
        if calls[0] == 2:
            raise LookupError
        return ROWS

    def work():
        try:
            return ids_in(SharedDataset.create(load, **place, timeout=DEADLINE / 2)[:])
        except LookupError:
            return "failed"

    first = processes.start(work)
    wait_for(lambda: calls[0])
    workers = [processes.start(work) for _ in range(50)]
    try:
        results = [worker.result() for worker in workers]
    finally:
        orphan[0] = -1
    first.process.join(DEADLINE)
    assert (calls[0], results.count("failed"), results.count([*range(20)])) == (3, 1, 49)


def test_wait_for_a_slow_loader_times_out(processes, place):
    began = shared_integers(1)
    processes.start(
        lambda: SharedDataset.create(lambda: began.__setitem__(0, 1) or time.sleep(99), **place)
    )
    wait_for(lambda: began[0])
    with pytest.raises(TimeoutError, match="still loading"):
        SharedDataset.create(ROWS, **place, timeout=0.05)


def test_workers_map_one_read_only_copy(processes):
    dataset = SharedDataset.create({"x": np.ones((1000, 1000))}, name="starts")
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 1000
    dataset.close()

    def mappings():
        mine = pickle.loads(pickled)
        assert mine[:]["x"].numpy().all()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1:] for line in lines if os.environ["TRL_SHARED_DIR"] in line]

    (mapping,) = processes.call(mappings)
    assert mapping[0] == "r--s"
    assert processes.call(mappings) == [mapping]


def test_other_rows_under_a_taken_name_are_refused(place):
    old = SharedDataset.create(ROWS, **place)
    assert len(SharedDataset.create(ROWS.numpy(), **place)) == 20
    for other in (ROWS[:5], batch(range(1, 21))):
        with pytest.raises(ValueError, match="exists, with other rows"):
            SharedDataset.create(other, **place)
    pickled = pickle.dumps(old)
    SharedDataset.open(**place).unlink()
    SharedDataset.create(ROWS[:5], **place)
    assert len(old[:]) == 20
    old.unlink()  # not its successor
    assert len(SharedDataset.open(**place)) == 5
    with pytest.raises(FileNotFoundError):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "bad", [ROWS[:0], [], {}, {"a": [1], "b": [1, 2]}, {"a": [object()]}, 3, lambda: None]
)
def test_bad_data_leaves_nothing(bad, place, tmp_path, shared_dir):
    with pytest.raises((TypeError, ValueError)):
        SharedDataset.create(bad, **place)
    assert not [*shared_dir.iterdir(), *tmp_path.glob("a b/*")]


def test_names_and_folders_of_other_things_are_refused(tmp_path):
    trl_shared.SharedReplayBuffer(4, name="buffer"), SharedDataset.create(ROWS, name="dataset")
    with pytest.raises(ValueError, match="shared buffer, not of a dataset"):
        SharedDataset.create(ROWS, name="buffer")
    with pytest.raises(ValueError, match="shared dataset, not of a buffer"):
        trl_shared.attach("dataset")
    (tmp_path / "notes").touch()
    with pytest.raises(FileExistsError, match="holds other files"):
        SharedDataset.create(ROWS, path=tmp_path)


def test_damaged_or_newer_files_are_an_error(tmp_path):
    SharedDataset.create(ROWS, path=tmp_path)
    os.chmod(tmp_path / "rows", 0o600)
    os.truncate(tmp_path / "rows", 100)
    with pytest.raises(OSError, match="damaged"):
        SharedDataset.open(path=tmp_path)
    record = json.loads((tmp_path / "meta.json").read_text())
    (tmp_path / "meta.json").write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(OSError, match="upgrade trl_shared"):
        SharedDataset.open(path=tmp_path)


@pytest.mark.parametrize("damage", ["missing", "short", "pickled"])
def test_damaged_memmap_folder_is_an_error_and_its_pickles_never_run(damage, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = ROWS.clone().update({"object": NonTensorData(Trap())} if damage == "pickled" else {})
    file = data.memmap(tmp_path / "saved").saved_path / "next" / "observation.memmap"
    {"missing": file.unlink, "short": lambda: os.truncate(file, 8), "pickled": int}[damage]()
    with pytest.raises(OSError, match="runs no pickles" if damage == "pickled" else "damaged"):
        SharedDataset.open(path=tmp_path / "saved")
    assert not (tmp_path / "ran").exists()


def test_two_handles_may_both_unlink(place):
    handles = SharedDataset.create(batch(range(3)), **place), SharedDataset.open(**place)
    for handle in handles:
        handle.unlink()
    with pytest.raises(FileNotFoundError):
        SharedDataset.open(**place)


def zeros(count, scale=1):
    return {"x": np.zeros(count * scale)}


def closure_over(count):
    return lambda: zeros(count)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: {"x": np.zeros(4)}, lambda: {"x": np.ones(4)}),
        (lambda: zeros(4), lambda: zeros(5)),
        (closure_over(4), closure_over(5)),
        (functools.partial(zeros, 4), functools.partial(zeros, 4, scale=2)),
    ],
)
def test_another_loader_gets_a_warning_and_the_same_one_does_not(place, processes, first, second):
    def reopen(pickled):
        warnings.simplefilter("error")
        return len(SharedDataset.create(pickle.loads(pickled), **place))

    SharedDataset.create(first, **place)
    assert processes.call(reopen, cloudpickle.dumps(first)) == 4
    with pytest.warns(UserWarning, match="another loader"):
        assert len(SharedDataset.create(second, **place)) == 4


@pytest.mark.filterwarnings("error")
def test_loader_that_counts_its_calls_is_still_the_same(place):
    calls = 0

    def load():
        nonlocal calls
        calls += 1
        return zeros(4)

    assert [len(SharedDataset.create(load, **place)) for _ in range(2)] == [4, 4]
    assert calls == 1

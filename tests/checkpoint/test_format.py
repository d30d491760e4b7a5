"""What earlier releases stored opens, and what is damaged does not."""

import json
import tarfile

import pytest
import torch

from tests.checkpoint.fixtures import FOLDER, example, frame_rows
from tests.replay.chats import assert_is_rollout
from tests.replay.rows import assert_same, batch, ids_in
from trl_shared import SharedDataset, SharedPrioritizedSampler, SharedReplayBuffer, attach, load
from trl_shared.checkpoint.save import checksum_of
from trl_shared.cli.main import main


def unpack(number, folder):
    with tarfile.open(FOLDER / f"{number}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


@pytest.mark.parametrize("number", [1, 2])
def test_stored_fixtures_open(tmp_path, number):
    unpack(number, tmp_path)
    buffers = [
        load(tmp_path / "checkpoint"),
        SharedReplayBuffer(4, samples_per_insert=2, min_size=2),
    ]
    buffers[1].load_state_dict(torch.load(tmp_path / "state.pt"))
    buffers.append(attach(path=tmp_path / "buffer"))
    if number > 1:  # release 0.1 saved only a handle
        buffers.append(torch.load(tmp_path / "buffer.pt", weights_only=False))
    for rb in buffers:
        assert (ids_in(rb[:]), rb["text"]) == ([4, 5, 2, 3], list("efcd"))
        assert (rb.write_count, rb.stats()["sample_budget"]) == (6, 9)
        rb.set_sampler(SharedPrioritizedSampler(1, 1, 0))
        sample = rb.sample(9)
        assert torch.equal(sample["priority_weight"], 0.5 ** sample["index"])
    assert ids_in(SharedDataset.open(path=tmp_path / "dataset")[:]) == [0, 1, 2]


def test_stored_late_columns_open(tmp_path):
    unpack(2, tmp_path)
    for rb in (load(tmp_path / "late-checkpoint"), attach(path=tmp_path / "late-buffer")):
        rb.add({"reward": 1})
        found = [rb[key].tolist() for key in ("reward", "lives", "loc")]
        assert found == [[2, 0.5, 1], [3, 0, 0], [[0, 0], [1, 1], [0, 0]]]
        assert list(rb["info"]) == [None, {7: (b"x", torch.ones(1))}, None]


def test_stored_frames_open(tmp_path):
    unpack(2, tmp_path)
    stores = load(tmp_path / "frames-checkpoint"), attach(path=tmp_path / "frames-buffer")
    for store in (*stores, SharedDataset.open(path=tmp_path / "frames-dataset")):
        assert_same(store[:].exclude("index", "text"), frame_rows().exclude("text"))
        assert store["text"] == list("abcdef")


def test_stored_ragged_rows_open(tmp_path):
    unpack(2, tmp_path)
    queues = load(tmp_path / "ragged-checkpoint"), attach(path=tmp_path / "ragged-buffer")
    for store in (*queues, SharedDataset.open(path=tmp_path / "ragged-dataset")):
        for number in range(4):
            assert_is_rollout(store[number], number)
    for queue in queues:
        queue.sample(4)
        assert_is_rollout(queue.sample(2)[0], 2)


def test_checkpoint_of_format_1_loads_into_a_buffer_with_dedup(tmp_path):
    unpack(1, tmp_path)
    rb = load(tmp_path / "checkpoint", dedup=["observation", "id"], compress=[])
    assert (ids_in(rb[:]), rb["text"]) == ([4, 5, 2, 3], list("efcd"))


@pytest.mark.filterwarnings("ignore:adding column")
def test_buffer_of_format_2_gains_columns(tmp_path):
    unpack(1, tmp_path)
    (rb := attach(path=tmp_path / "buffer")).add(batch(6).set("text", "g").set("loc", 1.5))
    assert (ids_in(rb[:]), rb["loc"].tolist()) == ([4, 5, 6, 3], [0, 0, 1.5, 0])


def test_looking_at_a_buffer_of_format_2_does_not_migrate_it(tmp_path, processes, capfd):
    unpack(1, tmp_path)
    processes.call(main, ["info", "--json", f"{tmp_path}/buffer"])
    assert json.loads(capfd.readouterr().out)["write_count"] == 6
    assert next(tmp_path.glob("buffer/*/*/control")).read_bytes()[8] == 2


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flip, lambda data: data[:-1], lambda data: data + b"x", None])
def test_damage_to_any_file_is_an_error_and_changes_nothing(tmp_path, damage):
    (rb := example()).dumps(tmp_path)
    rb.extend(batch([9]).set("text", "z"))
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(files) > 10
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        with pytest.raises(OSError, match=r"damaged|no whole checkpoint"):
            rb.loads(tmp_path)
        file.write_bytes(whole)
    assert ids_in(rb[:]) == [4, 5, 9, 3]


def test_newer_format_and_files_outside_the_folder(tmp_path):
    example().dumps(tmp_path)
    file = tmp_path / "storage/trl_shared.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(OSError, match=r"format 99.*upgrade"):
        load(tmp_path)
    manifest["body"]["files"]["../elsewhere"] = [1, ""]
    file.write_text(json.dumps(manifest | {"checksum": checksum_of(manifest["body"])}))
    with pytest.raises(OSError, match="outside its folder"):
        load(tmp_path)

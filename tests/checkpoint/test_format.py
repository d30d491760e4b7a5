"""What earlier releases stored opens, and what is damaged does not."""

import json
import tarfile

import pytest
import torch

from tests.checkpoint.fixtures import FOLDER, example
from tests.replay.rows import batch, ids_in
from trl_shared import SharedDataset, SharedPrioritizedSampler, SharedReplayBuffer, attach, load
from trl_shared.checkpoint.save import checksum_of
from trl_shared.cli.main import main


@pytest.mark.parametrize("number", [1])
def test_stored_fixtures_open(tmp_path, number):
    with tarfile.open(FOLDER / f"{number}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    buffers = [
        load(tmp_path / "checkpoint"),
        SharedReplayBuffer(4, samples_per_insert=2, min_size=2),
    ]
    buffers[1].load_state_dict(torch.load(tmp_path / "state.pt"))
    buffers.append(attach(path=tmp_path / "buffer"))
    for rb in buffers:
        assert (ids_in(rb[:]), rb["text"]) == ([4, 5, 2, 3], list("efcd"))
        assert (rb.write_count, rb.stats()["sample_budget"]) == (6, 9)
        rb.set_sampler(SharedPrioritizedSampler(1, 1, 0))
        sample = rb.sample(9)
        assert torch.equal(sample["priority_weight"], 0.5 ** sample["index"])
    assert ids_in(SharedDataset.open(path=tmp_path / "dataset")[:]) == [0, 1, 2]


def test_looking_at_a_buffer_of_format_2_does_not_migrate_it(tmp_path, processes, capfd):
    with tarfile.open(FOLDER / "1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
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

"""The heap of a buffer of format 2 becomes an arena.

Release 0.1 wrote 300 rows to each of the fixture's buffers and edited one. A writer of two more was
then killed halfway through its copy.
"""

import pytest
import torch

from tests.checkpoint.test_format import unpack
from trl_shared import attach
from trl_shared._native import core

pytestmark = pytest.mark.filterwarnings("ignore:.*filled its heap_size")

OLDEST = {"unbounded": 252, "bounded": 280}


def rows(numbers):
    texts = [f"{number}," * (2000 + number) + "!" * (number == 290) for number in numbers]
    pixels = torch.tensor(list(numbers))[:, None].expand(-1, 50)
    return {"id": list(numbers), "text": texts, "pixels": pixels}


def numbers_in(rb):
    data = rb[:]
    expected = rows(data["id"].tolist())
    assert data["text"] == expected["text"]
    assert torch.equal(data["pixels"], expected["pixels"])
    return sorted(expected["id"])


@pytest.mark.parametrize("name", OLDEST)
def test_values_open_whole_and_go_with_their_rows(tmp_path, name):
    unpack("heap-2", tmp_path)
    rb = attach(path=tmp_path / name, force=True)
    assert numbers_in(rb) == list(range(OLDEST[name], 302))
    assert not [*(tmp_path / name).rglob("chunk-*"), *(tmp_path / name).rglob("heap")]
    size, used = len(rb), rb.stats()["heap_bytes"]
    for number in range(302, 420):
        rb.extend(rows([number]), timeout=0)
        assert numbers_in(rb)[-1] == number
        assert len(rb) > 0.8 * size
    assert rb.stats()["heap_bytes"] < max(used, 200_000)


def test_migration_that_stops_before_its_last_step_is_repeated(tmp_path, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    unpack("heap-2", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(core, "format", stop)
        with pytest.raises(KeyboardInterrupt):
            attach(path=tmp_path / "unbounded", force=True)
    assert numbers_in(attach(path=tmp_path / "unbounded", force=True)) == list(range(252, 302))

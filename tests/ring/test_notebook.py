"""How a buffer looks in a notebook."""

from xml.etree import ElementTree

import pytest
import torch
from torchrl.data import TensorDictReplayBuffer

import trl_shared
from trl_shared import SharedStorage


def texts(thing):
    return [text.strip() for text in ElementTree.fromstring(thing._repr_html_()).itertext()]


@pytest.mark.parametrize("face", ["buffer", "storage", "numpy", "remote"])
def test_keys_fill_and_memory_are_text(face):
    rb = TensorDictReplayBuffer(storage=SharedStorage(4, name="<b>&"))
    with trl_shared.rpc.serve(rb, 0) as server:
        thing = {
            "buffer": lambda: rb,
            "storage": lambda: rb.storage,
            "numpy": lambda: trl_shared.numpy.attach("<b>&"),
            "remote": lambda: trl_shared.rpc.connect(server.address, transport="network"),
        }[face]()
        assert texts(thing)[-1] == "Nothing has been written yet."
        rb.add({"next": {"<script>": torch.zeros(1 << 18)}})
        found, memory = texts(thing), rb.stats()["memory_bytes"] / 2**20
        assert {"<b>&", f"1 of 4 (25%), {memory:.1f} MiB"} < set(found)
        assert found[-3:] == ["next.<script>", "float32", "(262144,)"]
        thing.close()
        assert thing._repr_html_() is None

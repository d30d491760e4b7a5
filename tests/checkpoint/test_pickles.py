"""Handles that release 0.1 pickled still work, though their classes have moved."""

import pickle
import tarfile
from pathlib import Path

import pytest
import torch

from tests.checkpoint.fixtures import FOLDER
from tests.checkpoint.pickles import UsersBuffer
from tests.replay.rows import batch, ids_in
from trl_shared import SharedStorage, rpc
from trl_shared.net.zeromq import addresses
from trl_shared.replay.shared_buffer import buffer_on
from trl_shared.ring.local.ring import LocalRing
from trl_shared.shm.segment import Segment


@pytest.fixture
def handles(shared_dir):
    class Relocating(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "PosixPath":
                return lambda *parts: shared_dir / Path(*parts).name
            return super().find_class(module, name)

    with tarfile.open(FOLDER / "pickles-0.1.tar.gz") as archive:
        archive.extractall(shared_dir, filter="data")
    with open(shared_dir / "handles.pickle", "rb") as file:
        return Relocating(file).load()


def check_works(rb, size=4):
    assert set(ids_in(rb.sample())) <= {0, 1, 2, 3}
    rb.extend(batch([2]))
    assert len(pickle.loads(pickle.dumps(rb))) == size + 1


def test_local_handles(handles):
    found = handles[0]
    for rb in found["buffers"].values():
        check_works(rb)
    assert isinstance(found["buffers"]["subclass"], UsersBuffer)
    assert found["class"] is type(UsersBuffer(storage=SharedStorage(1)))
    assert "priority_weight" in found["buffers"]["prioritized"].sample()
    assert found["buffers"]["rate-limited"].stats()["sample_budget"] == 8
    found["fields"].add((3, 4.0))
    assert found["fields"]["reward"].tolist() == [2, 4]
    assert ids_in(found["storage"][:]) == [0, 1, 2, 3]
    assert len(list(found["batches"])) == 3
    assert ids_in(found["dataset"][:]) == [0, 1, 2]
    assert found["counter"].add(1) == 4
    assert found["parameters"].pull(torch.nn.Linear(2, 1)) == found["parameters"].version


def test_remote_handles(handles, shared_dir):
    found, servers = handles[1], {}
    for ring in found["shards"]._trl_shared_rows.store.rings:
        served = buffer_on(LocalRing(Segment(shared_dir / ring.id)))
        servers[ring.id] = rpc.serve(served, 0)
    for size, (name, rb) in enumerate(found.items(), 4):
        for ring in rb._trl_shared_rows.store.rings:  # the servers have other ports now
            ring.session.link._ways = [addresses.parse(servers[ring.id].address)]
        check_works(rb, size + 4 * (name == "shards"))
    for server in servers.values():
        server.close()

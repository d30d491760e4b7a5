import itertools
import os
import pickle
from pathlib import Path

import pytest
from torchrl.data import RemoteTensorDictReplayBuffer, TensorDictReplayBuffer

from trl_shared import SharedReplayBuffer, SharedStorage, attach

_names = (f"buffer-{number}" for number in itertools.count())


class UsersBuffer(TensorDictReplayBuffer):
    pass


def _drop_in(cls):
    return lambda size, ndim=1, **options: cls(storage=SharedStorage(size, ndim=ndim), **options)


def _attached(size, ndim=1, **options):
    return attach(SharedStorage(size, ndim=ndim, name=next(_names)).name, **options)


def _on_disk(size, **options):
    path = Path(os.environ["TRL_SHARED_DIR"], next(_names))
    return SharedReplayBuffer(size, path=path, **options)


def _unpickled(*args, **options):
    return pickle.loads(pickle.dumps(_drop_in(UsersBuffer)(*args, **options)))


WAYS = {
    "drop-in": _drop_in(TensorDictReplayBuffer),
    "SharedReplayBuffer": SharedReplayBuffer,
    "attached": _attached,
    "on disk": _on_disk,
    "unpickled subclass": _unpickled,
    "RemoteTensorDictReplayBuffer": _drop_in(RemoteTensorDictReplayBuffer),
}


def pytest_generate_tests(metafunc):
    if "make" in metafunc.fixturenames:
        metafunc.parametrize("make", list(WAYS), indirect=True)


@pytest.fixture
def make(request):
    """Makes a buffer, in each of the ways that there are to reach one."""
    return WAYS[request.param]

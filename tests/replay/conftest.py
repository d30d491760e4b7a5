import itertools
import pickle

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


def _unpickled(*args, **options):
    return pickle.loads(pickle.dumps(_drop_in(UsersBuffer)(*args, **options)))


WAYS = {
    "drop-in": _drop_in(TensorDictReplayBuffer),
    "SharedReplayBuffer": SharedReplayBuffer,
    "attached": _attached,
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

import itertools
import os
import pickle
from pathlib import Path

import pytest
from torchrl.data import RemoteTensorDictReplayBuffer, TensorDictReplayBuffer

from trl_shared import SharedReplayBuffer, SharedStorage, attach

SETTINGS = "ndim", "dedup", "compress", "ragged", "heap_size", "new_keys", "optional", "dtypes"

_names = (f"buffer-{number}" for number in itertools.count())


class UsersBuffer(TensorDictReplayBuffer):
    pass


def _storage(size, options, name=None):
    """Takes the storage's keywords out of `options`."""
    keywords = SETTINGS if name else (*SETTINGS, "ragged_as")
    return SharedStorage(size, name=name, **{k: options.pop(k) for k in keywords if k in options})


def _drop_in(cls):
    return lambda size, **options: cls(storage=_storage(size, options), **options)


def _attached(size, **options):
    return attach(_storage(size, options, next(_names)).name, **options)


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

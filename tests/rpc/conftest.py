import contextlib
import itertools

import pytest

import trl_shared
from tests.rpc.hosts import Cluster, here


@pytest.fixture
def cluster(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(*names, **link):
            return stack.enter_context(Cluster(names, tmp_path / f"store-{next(numbers)}", **link))

        yield start


def serve(size=100, **options):
    here.rb = trl_shared.SharedReplayBuffer(size, **options)
    here.server = trl_shared.rpc.serve(here.rb)


def connect(worker="buffer0", **options):
    here.rb = trl_shared.rpc.connect(worker=worker, **{"transport": "network"} | options)
    return here.rb.transport

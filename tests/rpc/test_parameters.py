import pytest

import trl_shared
from tests.hogwild.test_parameters import network, publish_for_ever, value_of
from tests.processes import wait_for
from tests.rpc.conftest import serve
from tests.rpc.hosts import here
from trl_shared.hogwild import SharedParameters


def serve_weights():
    here.weights = SharedParameters(network(0, 300))
    here.weight_server = trl_shared.rpc.serve(here.weights)


def connect(**options):
    return trl_shared.rpc.connect(worker="buffer0", **options)


def test_remote_actor_pulls_whole_versions_from_a_remote_learner(cluster):
    group = cluster("buffer0", "learner", "actor")
    group.buffer0(serve_weights)
    group.learner.start(lambda: publish_for_ever(connect(transport="network"), 300))

    def act():
        weights, actor = connect(transport="network"), network(-1, 300)

        def pull():
            version = weights.pull(actor)
            assert value_of(actor) == version
            return version

        wait_for(lambda: pull() > 20)
        return weights.transport

    assert group.actor(act) == "network"
    assert group.buffer0(lambda: connect().transport) == "shm"


def test_kind_chooses_between_a_buffer_and_parameters(cluster):
    group = cluster("buffer0", "actor")
    group.buffer0(serve_weights)
    with pytest.raises(TimeoutError, match="served no buffer"):
        group.actor(lambda: connect(batch_size=2, timeout=0.2))
    group.buffer0(serve)
    group.buffer0(serve_weights)
    assert group.actor(lambda: (len(connect()), connect(kind="parameters").version)) == (0, 0)

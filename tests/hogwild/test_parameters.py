import copy
import itertools
import os
import pickle

import pytest
import torch
from torch import nn

import trl_shared
from tests.processes import shared_integers, wait_for
from trl_shared.hogwild import SharedParameters


def network(value=0, width=64):
    return filled(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)), value)


def filled(module, value):
    for tensor in module.state_dict().values():
        tensor.fill_(value)
    return module


def value_of(module):
    """The one value in all its parameters and buffers."""
    (value,) = {float(end) for t in module.state_dict().values() for end in (t.min(), t.max())}
    return value


def publish_for_ever(weights, width):
    torch.set_num_threads(1)  # OpenMP does not survive a fork
    learner = network(0, width)
    for version in itertools.count(weights.version + 1):
        assert weights.publish(filled(learner, version)) == version


def test_pull_gives_the_latest_version_in_place():
    weights, actor = SharedParameters(network(7)), network()
    address = actor[0].weight.data_ptr()
    assert (weights.pull(actor), value_of(actor)) == (0, 7)
    assert [weights.publish(network(value)) for value in range(5)] == [1, 2, 3, 4, 5]
    assert (weights.pull(actor), value_of(actor), weights.version) == (5, 4, 5)
    assert actor[0].weight.data_ptr() == address


def test_only_a_module_that_has_the_version_is_spared_the_copy():
    weights, actor = SharedParameters(network(1)), network()
    weights.pull(actor)
    weights.pull(filled(actor, 9))
    assert value_of(actor) == 9
    weights.pull(actor, force=True)
    assert value_of(actor) == 1
    SharedParameters(network(2)).pull(actor)
    assert value_of(actor) == 2
    for _ in range(20):  # a new module can have a dead one's id
        weights.pull(actor := network())
        assert value_of(actor) == 1


def test_no_pull_mixes_versions_though_publishers_are_killed(processes):
    weights, actor, versions = SharedParameters(network(0, 400)), network(0, 400), [0]

    def pull():
        versions.append(weights.pull(actor))
        assert value_of(actor) == versions[-1] >= versions[-2]
        return versions[-1]

    for _ in range(20):
        goal, publisher = versions[-1] + 50, processes.start(publish_for_ever, weights, 400)
        wait_for(lambda goal=goal: pull() > goal)
        publisher.pause()
        pull()
        publisher.kill()
        assert pull() == weights.version


def test_pull_that_is_overtaken_midway_mixes_no_versions(processes):
    weights, learner = SharedParameters(network(0, 400)), network(0, 400)
    pulls, is_done = shared_integers(1), shared_integers(1)

    def pull_until_done():
        torch.set_num_threads(1)
        actor = network(0, 400)
        while not is_done[0]:
            assert weights.pull(actor, force=True) == value_of(actor)
            pulls[0] += 1

    puller = processes.start(pull_until_done)
    for _ in range(150):
        goal = pulls[0] + 2
        wait_for(lambda goal=goal: pulls[0] >= goal or not puller.process.is_alive())
        if not puller.process.is_alive():
            break
        puller.pause()
        for _ in range(4):  # more versions than are kept
            weights.publish(filled(learner, weights.version + 1))
        puller.resume()
    is_done[0] = True
    puller.result()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_start_methods_share_them(processes, method):
    weights = SharedParameters(actor := network())
    assert processes.call(weights.publish, network(3), method=method) == weights.pull(actor) == 1
    assert value_of(actor) == 3


def test_a_pickle_and_a_name_share_them_and_a_deep_copy_does_not(shared_dir):
    with SharedParameters(actor := network(), name="policy") as weights:
        pickle.loads(pickle.dumps(weights)).publish(network(4))
        assert (SharedParameters(network(8), name="policy").pull(actor), value_of(actor)) == (1, 4)
        with copy.deepcopy(weights) as other:
            weights.publish(network(5))
            assert (other.pull(actor), value_of(actor)) == (0, 4)
    trl_shared.unlink("policy")
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_odd_tensors_round_trip(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def odd():
        module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last, dtype=torch.bfloat16)
        module.tied = module.bias
        module.register_buffer("none", torch.empty(0, 3))
        module.register_buffer("mask", torch.rand(50) > 0.5, persistent=False)
        return module.to(device)

    learner, actor = odd(), odd()
    SharedParameters(learner).pull(actor)
    torch.testing.assert_close(actor.state_dict(), learner.state_dict(), rtol=0, atol=0)
    assert torch.equal(actor.mask, learner.mask)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (network(1, 32), ValueError, "0.weight"),
        (network(1).double(), ValueError, "float64"),
        (network(1)[:1], KeyError, "1.bias"),
        (network(1).state_dict(), TypeError, "Module itself"),
    ],
)
def test_another_kind_of_module_is_refused(bad, error, message):
    weights = SharedParameters(network(2))
    for method in (weights.publish, weights.pull):
        with pytest.raises(error, match=message):
            method(bad)
    assert weights.version == 0
    assert isinstance(bad, dict) or value_of(bad) == 1


def test_share_memory_alone_shows_half_written_weights_and_a_pull_does_not(processes):
    model, actor = network().share_memory(), network()
    weights = SharedParameters(model)
    processes.call(lambda: filled(model[0], 1) and None)  # an update that is half done
    weights.pull(actor)
    assert [float(each.bias.detach()[0]) for each in (*model, *actor)] == [1, 0, 0, 0]

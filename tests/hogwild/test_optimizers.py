import copy
import io
import multiprocessing
import pickle

import cloudpickle
import pytest
import torch
from torch import nn, optim

from tests.processes import DEADLINE, output_of, wait_for
from trl_shared.hogwild import SharedAdam, SharedCounter, SharedRMSprop

RULES = [
    (SharedAdam, optim.Adam, {}),
    (SharedAdam, optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (SharedAdam, optim.Adam, {"foreach": True}),
    (SharedAdam, optim.Adam, {"fused": True}),
    (SharedRMSprop, optim.RMSprop, {}),
    (SharedRMSprop, optim.RMSprop, {"momentum": 0.9, "centered": True, "foreach": True}),
]


def skip_if_a_forked_child_cannot_train():
    if torch.cuda.is_available():
        pytest.skip("beside a GPU, torch refuses backward() in a fork of a process that has run it")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def train(model, optimizer, steps=1):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.arange(3.0) + step % 5).square().sum().backward()
        optimizer.step()


def grouped(cls, model, **options):
    groups = [{"params": model[0].parameters(), "lr": 0.03}]
    optimizer = cls(groups, lr=0.01, **options)
    optimizer.add_param_group({"params": model[2].parameters()})
    return optimizer


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def steps_of(optimizer):
    return {int(state["step"]) for state in optimizer.state.values()}


@pytest.mark.parametrize(("shared", "stock", "options"), RULES)
def test_one_process_matches_torch_step_for_step(shared, stock, options):
    models = network(), network()
    optimizers = grouped(shared, models[0], **options), grouped(stock, models[1], **options)
    schedulers = [optim.lr_scheduler.StepLR(each, 3, 0.5) for each in optimizers]
    assert_same(*optimizers)
    for step in range(10):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            model[0].bias.requires_grad_(step > 3)
            train(model, optimizer)
            scheduler.step()
        assert_same(*models)
        assert_same(*optimizers)


@pytest.mark.parametrize(("shared", "stock", "options"), RULES[::4])
def test_checkpoints_go_both_ways_and_reach_every_process(shared, stock, options):
    theirs, ours = network(), network()
    torchs, optimizer = grouped(stock, theirs), grouped(shared, ours)
    elsewhere = pickle.loads(pickle.dumps(optimizer))
    train(theirs, torchs, 3)
    ours.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(torchs.state_dict())
    assert_same(elsewhere, torchs)

    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = grouped(stock, theirs)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(ours, optimizer, 2)
    train(theirs, resumed, 2)
    assert_same(ours, theirs)
    assert steps_of(elsewhere) == {5}


def test_state_that_does_not_fit_changes_nothing():
    model, wide = nn.Linear(3, 1), nn.Linear(3, 2)
    optimizer = SharedAdam(model.parameters())
    train(model, optimizer)
    before = optimizer.state_dict()
    for other, options in ((wide, {}), (copy.deepcopy(model), {"amsgrad": True})):
        train(other, bad := optim.Adam(other.parameters(), 0.5, **options))
        with pytest.raises(ValueError, match="the saved"):
            optimizer.load_state_dict(bad.state_dict())
        torch.testing.assert_close(optimizer.state_dict(), before)


def test_closure_and_hooks_run_once():
    optim.Adam(network().parameters())  # makes torch wrap Adam.step too
    optimizer, calls = SharedAdam(network().parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    assert optimizer.step(lambda: calls.append("closure") or 7) == 7
    assert calls == ["hook", "closure"]


def train_from(source, *arguments):
    train(*source(*arguments))


def train_from_queue(queue):
    train(*queue.get(timeout=DEADLINE))


@pytest.mark.parametrize("route", ["fork", "spawn", "forkserver", "queue", pickle, cloudpickle])
def test_every_route_shares_parameters_and_state(processes, route):
    if route not in ("spawn", "forkserver"):
        skip_if_a_forked_child_cannot_train()
    model, expected = network(), network()
    optimizer, stock = SharedAdam(model.parameters()), optim.Adam(expected.parameters())
    if route == "queue":
        child = processes.start(train_from_queue, queue := multiprocessing.Queue())
        queue.put((model, optimizer))
        child.result()
    elif isinstance(route, str):
        processes.call(train, model, optimizer, method=route)
    else:
        processes.call(train_from, pickle.loads, route.dumps((model, optimizer)))
    train(expected, stock)
    assert_same(model, expected)
    assert_same(optimizer, stock)


@pytest.mark.slow
def test_pickle_under_torchs_other_sharing_strategy(processes):
    program = """
        import pickle, torch
        from tests.hogwild.test_optimizers import *
        torch.multiprocessing.set_sharing_strategy("file_system")
        model = network()
        optimizer = SharedAdam(model.parameters())
        train(*pickle.loads(pickle.dumps((model, optimizer))))
        print(steps_of(optimizer), torch.equal(model[0].bias, network()[0].bias))
    """
    assert output_of(processes.program(program, warm=True)) == "{1} False\n"


def test_model_that_was_pickled_apart_gets_a_warning():
    model = network()
    copies = [pickle.loads(pickle.dumps(each)) for each in (model, SharedAdam(model.parameters()))]
    with pytest.warns(RuntimeWarning, match="send both in one object"):
        train(*copies)


def test_deep_copy_is_independent():
    model = network()
    train(model, optimizer := SharedAdam(model.parameters()))
    other_model, other = copy.deepcopy((model, optimizer))
    train(other_model, other)
    assert (steps_of(optimizer), steps_of(other)) == ({1}, {2})
    train(model, optimizer)
    assert_same(model, other_model)


def spoil_gradients(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    model(torch.full([3], 9.0)).sum().backward()
    optimizer.param_groups[0]["lr"] = 5


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.usefixtures("warm_spawn")
def test_gradients_and_settings_stay_in_each_process(processes, method, optimizer_first):
    if method == "fork":
        skip_if_a_forked_child_cannot_train()
    model = network()
    optimizer = optimizer_first and SharedAdam(model.parameters())
    model(torch.ones(3)).sum().backward()
    model.share_memory()
    optimizer = optimizer or SharedAdam(model.parameters())
    before = [parameter.grad.clone() for parameter in model.parameters()]
    processes.call(spoil_gradients, model, optimizer, method=method)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_workers_steps_add_up_and_are_all_counted(processes):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = SharedAdam([weight], lr=1, betas=(0.0, 0.0))  # each step moves it by 1

    def descend():
        weight.grad = torch.ones(1)
        for _ in range(3000):
            optimizer.step()

    for worker in [processes.start(descend) for _ in range(4)]:
        worker.result()
    assert steps_of(optimizer) == {12_000}
    assert float(weight.detach()) < -0.9 * 12_000


def test_training_goes_on_after_workers_are_killed(processes):
    skip_if_a_forked_child_cannot_train()
    model, steps = network(), SharedCounter()
    optimizer = SharedAdam(model.parameters(), lr=0.01)

    def work():
        while True:
            train(model, optimizer)
            steps.add()

    for _ in range(5):
        goal, workers = steps.value + 20, [processes.start(work) for _ in range(2)]
        wait_for(lambda goal=goal: steps.value > goal)
        for worker in workers:
            worker.kill()
    for _ in range(3):  # Adam's error has brief spikes, and the workers' race decides when
        train(model, optimizer, 300)
        if (error := model(torch.arange(3.0)).abs().max()) < 0.05:
            break
    assert error < 0.05


@pytest.mark.parametrize("shared", [SharedAdam, SharedRMSprop])
def test_step_leaves_cuda_alone_on_a_machine_with_a_gpu(shared, monkeypatch):
    (weight := nn.Parameter(torch.zeros(1))).grad = torch.ones(1)
    optimizer = shared([weight])
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    optimizer.step()
    assert weight < 0

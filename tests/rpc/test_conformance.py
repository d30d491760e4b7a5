"""The tests of the local buffer again, on a remote one. Those that take `make` run on shards too.

A test that cannot apply says why, with the marker `local_only` or `not_in_rpc_group`.
"""

import functools
import os

import pytest

from tests.builds import ROOT, run_tests
from tests.processes import Processes
from tests.replay import (
    test_arena,
    test_budgets,
    test_conformance,
    test_dedup,
    test_ensembles,
    test_epochs,
    test_language_models,
    test_late_columns,
    test_limits,
    test_ragged,
    test_ranking,
    test_transforms,
    test_units,
)
from tests.replay.samplers import test_groups, test_priorities, test_slices, test_staleness
from tests.replay.test_limits import stuck  # noqa: F401
from tests.rpc.over_the_network import Servers, Thread, awaits_a_reply, sleeps_between_polls

IN_GROUP = os.environ.get("TRANSPORT") == "group"
LEFT_OUT = {"local_only", "not_in_rpc_group"} if IN_GROUP else {"local_only"}


@pytest.fixture(scope="module")
def servers():
    with Servers(IN_GROUP) as started:
        yield started


@pytest.fixture(params=[1, 2], ids=["remote", "shards"])
def make(request, servers, monkeypatch):
    if request.param > 1:  # a forked child would write to another shard than its parent
        use_threads_for_processes(monkeypatch)
    return functools.partial(servers.make, shards=request.param)


def use_threads_for_processes(monkeypatch):
    monkeypatch.setattr(Processes, "start", lambda _, work, *args, **__: Thread(work, args))


class Remote:
    """A subclass has the tests of `module`, in which every buffer is now a remote one."""

    def __init_subclass__(cls, module):
        cls.module, cls.pytestmark = module, getattr(module, "pytestmark", [])
        for name, test in vars(module).items():
            if name.startswith("test_"):
                marks = {mark.name for mark in getattr(test, "pytestmark", [])}
                if not marks & LEFT_OUT:
                    setattr(cls, name, staticmethod(test))

    @pytest.fixture(autouse=True)
    def _remote_buffers(self, request, servers, monkeypatch):
        for mark in request.node.iter_markers():
            if mark.name in LEFT_OUT:
                pytest.skip(*mark.args)
        replace = functools.partial(monkeypatch.setattr, self.module, raising=False)
        replace("SharedReplayBuffer", servers.make)
        replace("attach", servers.attach)
        if IN_GROUP:  # a forked child cannot use its parent's group
            use_threads_for_processes(monkeypatch)
        if "shards" in request.node.name:
            replace("is_asleep_on_a_futex", sleeps_between_polls)
        elif not IN_GROUP:
            replace("is_asleep_on_a_futex", awaits_a_reply)
        before = servers.buffers_made
        yield
        if not request.node.get_closest_marker("skip"):
            assert servers.buffers_made > before, "it uses no remote buffer; mark it local_only"


class TestMethods(Remote, module=test_conformance):
    pass


class TestArena(Remote, module=test_arena):
    pass


class TestDedup(Remote, module=test_dedup):
    pass


class TestLateColumns(Remote, module=test_late_columns):
    pass


class TestLimits(Remote, module=test_limits):
    pass


class TestPriorities(Remote, module=test_priorities):
    pass


class TestSlices(Remote, module=test_slices):
    pass


class TestEnsembles(Remote, module=test_ensembles):
    pass


class TestEpochs(Remote, module=test_epochs):
    pass


class TestRanking(Remote, module=test_ranking):
    pass


class TestUnits(Remote, module=test_units):
    pass


class TestRagged(Remote, module=test_ragged):
    pass


class TestLanguageModels(Remote, module=test_language_models):
    pass


class TestGroups(Remote, module=test_groups):
    pass


class TestStaleness(Remote, module=test_staleness):
    pass


class TestBudgets(Remote, module=test_budgets):
    pass


class TestTransforms(Remote, module=test_transforms):
    pass


@pytest.mark.parametrize("tests", Remote.__subclasses__())
@pytest.mark.slow
def test_in_a_torch_rpc_group(tests):
    """In another pytest, as a process that has been in a group cannot fork members of another."""
    result = run_tests(ROOT, f"{__file__}::{tests.__name__}", env={"TRANSPORT": "group"})
    assert result.returncode == 0, result.stdout + result.stderr

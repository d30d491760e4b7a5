"""The tests of the local buffer again, on a remote one and on shards."""

import pytest

from tests.builds import ROOT, run_tests

FILES = "conformance", "priorities", "slices", "transforms", "limits", "heap"
# These signal their processes, reach the buffer by name, or build it on a storage of their own.
LOCAL = """
    kill death wakes ctrl_c stalemate sleeps_through data_loader forks no_sampler read_only
    bad_priority binds_every make_nothing always_beaten had_the_storage torchrl stock plain
    never_fit_is dead_ones one_reader_in_order process- absent_at_its_end users_pass on_this_machine
"""


@pytest.mark.parametrize("transport", ["group", "address"])
def test_over_the_network(transport):
    left_out = " or ".join(LOCAL.split())
    selection = "-k", f"test_conformance or not ({left_out})"
    files = (f"tests/replay/test_{name}.py" for name in FILES)
    plugin = "-p", "tests.rpc.over_the_network"
    result = run_tests(ROOT, *plugin, *files, *selection, env={"TRANSPORT": transport})
    assert result.returncode == 0, result.stdout + result.stderr

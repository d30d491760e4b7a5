"""Whole jobs. torchrun listens on every interface, so they run only on hosts of their own."""

import os
import subprocess

import pytest

from tests.conftest import ROOT
from tests.processes import warm_python
from tests.rpc.hosts import Cluster, can_make_hosts

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs namespaces")


@pytest.fixture(autouse=True)
def warm_workers(monkeypatch):
    monkeypatch.setenv("PYTHON_EXEC", warm_python())


def torchrun(*arguments):
    command = [warm_python(), "-m", "torch.distributed.run", *map(str, arguments)]
    interfaces = dict.fromkeys(["TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "eth0")
    # In a process namespace of its own, so that no worker outlives a timeout.
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", *command]
    job = subprocess.run(
        command, env=os.environ | interfaces, capture_output=True, text=True, timeout=150
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.mark.parametrize("example", ["multi_node/train.py", "apex.py"])
@pytest.mark.slow
def test_example_on_two_machines(example):
    with Cluster(["buffer", "actors"], None) as hosts:
        for node, (member, count) in enumerate([(hosts.buffer, 2), (hosts.actors, 1)]):
            group = "--nnodes=2", f"--node-rank={node}", "--master-addr=10.0.0.1"
            script = ROOT / "examples" / example, "--updates=200"
            member.start(torchrun, *group, f"--nproc-per-node={count}", *script)
        output = hosts.buffer.result(160) + hosts.actors.result(160)
    for line in ("1 reaches the buffer by shm", "2 reaches the buffer by network", "update 200: "):
        assert line in output


@pytest.mark.slow
def test_named_buffer_has_every_acknowledged_row_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # or stale addresses are used
    job = ROOT / "tests/rpc/restarted_job.py", tmp_path / "acknowledged"
    with Cluster(["buffer"], None) as hosts:
        group = "--nproc-per-node=2", "--max-restarts=1", "--standalone", "--local-addr=10.0.0.1"
        output = hosts.buffer.start(torchrun, *group, *job).result(160)
    rows = [int(row) for row in (tmp_path / "acknowledged").read_text().split()]
    assert len(rows) > 50
    assert f"kept {rows}"[:-1] in output

"""Ray gets its settings only where there is no route out. Nothing here connects to anything."""

import os
import shutil
import sys

import pytest

from tests import offline
from tests.processes import DEADLINE, can_unshare
from tests.rpc.hosts import Cluster, can_make_hosts

needs_namespace = pytest.mark.skipif(not offline.can_go_offline(), reason="needs a namespace")


def shown(script):
    options = {"capture_output": True, "text": True, "check": True, "timeout": DEADLINE}
    return offline.run_offline(["sh", "-c", script], **options).stdout.splitlines()


@needs_namespace
def test_every_route_ends_at_loopback():
    assert shown("readlink /proc/self/ns/net") != [os.readlink("/proc/self/ns/net")]
    assert shown("tail -n +2 /proc/net/route") == []
    assert {line.split()[-1] for line in shown("cat /proc/net/ipv6_route || true")} <= {"lo"}
    assert shown('ls "$HOME"; echo $RAY_USAGE_STATS_ENABLED') == ["ray_bootstrap_config.yaml", "0"]


@needs_namespace
def test_user_without_privileges_gets_a_namespace_too(processes, tmp_path):
    if not (os.geteuid() == 0 and shutil.which("setpriv") and can_unshare("--user")):
        pytest.skip("needs privileges to give up, and user namespaces")
    command = [sys.executable, offline.__file__, tmp_path, "tail", "-n+2", "/proc/net/route"]
    program = processes.program(
        "import os, sys; os.execv(sys.argv[1], sys.argv[1:])",
        *command,
        wrapper=["setpriv", "--bounding-set=-sys_admin"],
    )
    assert program.communicate(timeout=DEADLINE) == ("", "")


@pytest.mark.skipif(not can_make_hosts(), reason="needs namespaces")
def test_hosts_of_a_cluster_reach_only_each_other():
    def routes():
        offline.check_offline()
        with open("/proc/net/route") as table:
            return [line.split()[:3] for line in table][1:]

    with Cluster(["buffer"], None) as hosts:
        assert hosts.buffer(routes) == [["eth0", "0000000A", "00000000"]]  # 10.0.0.0, no gateway


def test_settings_are_refused_on_the_machines_network(tmp_path):
    with pytest.raises(RuntimeError, match="must not start"):
        offline.configure_ray(str(tmp_path))
    assert not os.listdir(tmp_path)

"""Runs Ray in a network namespace with no route out.

Whenever Ray starts, it asks cloud metadata hosts where it is, even with usage stats off.
"""

import ctypes
import fcntl
import functools
import os
import secrets
import site
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_NEW_NET, _NEW_USER = 0x40000000, 0x10000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_MADE = "TRL_SHARED_OFFLINE_NAMESPACE"  # a variable, so that child programs know it too


def go_offline():
    """Moves this process to a new network namespace, which has only loopback."""
    libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_NEW_NET):
        if libc.unshare(_NEW_USER | _NEW_NET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.environ[_MADE] = os.readlink("/proc/thread-self/ns/net")


def check_offline():
    if os.environ.get(_MADE) != os.readlink("/proc/thread-self/ns/net"):
        raise RuntimeError("Ray must not start on this network; start it with run_offline()")


def configure_ray(folder):
    """For this process and its children. The folder's path must be short enough for sockets."""
    check_offline()
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray asks no cloud
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=folder,
        RAY_TMPDIR=folder,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_worker_niceness="0",  # or its workers starve beside a busy test
        # Left to itself, some releases of Ray give the head a token that the other nodes lack.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(16),
    )


def run_offline(command, **options):
    """`subprocess.run`, in a namespace of its own and with Ray's settings."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return subprocess.run([sys.executable, __file__, folder, *command], **options)


@functools.cache
def can_go_offline():
    return run_offline(["true"], capture_output=True, timeout=60).returncode == 0


if __name__ == "__main__":
    go_offline()
    configure_ray(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])

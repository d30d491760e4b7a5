"""The addresses on which this process serves. Several objects may share one."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trl_shared.net.server.listener import Listener
from trl_shared.net.server.log import Log, RelayedLog
from trl_shared.net.server.workers import Workers
from trl_shared.net.zeromq.addresses import WILDCARDS, Address, resolve
from trl_shared.net.zeromq.auth import Token

_BACKLOG = 4096


@dataclass
class _Use:
    endpoint: Listener | Workers
    log: RelayedLog
    credentials: list[bytes]
    workers: int
    users: int = 0


_lock = threading.RLock()
_uses: dict[Address, _Use] = {}


@contextlib.contextmanager
def endpoint_on(
    address: Address, token: Token, encrypt: bool, workers: int
) -> Iterator[Listener | Workers]:
    """This process's, if it listens there already."""
    family, place = resolve(address)
    address, credentials = Address.of(place), token.credentials(encrypt)
    with _lock:
        use = _uses.get(address) or _start(family, place, token, encrypt, workers)
        if use.credentials != credentials or workers not in (1, use.workers):
            raise ValueError(
                f"this process serves on {address} with another token, encrypt= or workers=; pass "
                "the same, or use another port"
            )
        _uses[use.endpoint.address] = use
        use.users += 1
    try:
        yield use.endpoint
    finally:
        with _lock:
            use.users -= 1
            if not use.users:
                _uses.pop(use.endpoint.address, None)
                with contextlib.closing(use.log):
                    use.endpoint.close()


def _start(family: int, place: Any, token: Token, encrypt: bool, workers: int) -> _Use:
    with contextlib.ExitStack() as on_error:
        log = on_error.enter_context(contextlib.closing(RelayedLog()))
        endpoint = _open(family, place, token, encrypt, workers, log)
        on_error.pop_all()
    return _Use(endpoint, log, token.credentials(encrypt), workers)


def _open(
    family: int, place: Any, token: Token, encrypt: bool, workers: int, log: Log
) -> Listener | Workers:
    with contextlib.ExitStack() as on_error:
        first = on_error.enter_context(_listen(family, place))
        if workers == 1:
            return Listener(first, token, encrypt, log)
        # The kernel spreads connections over these. The first shares its port only now, so that
        # it was refused if another server has it.
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        others = (_listen(family, first.getsockname(), True) for _ in range(1, workers))
        endpoint = Workers([first, *map(on_error.enter_context, others)], token, encrypt, log)
        on_error.pop_all()
        return endpoint


def _listen(family: int, place: Any, shares: bool = False) -> socket.socket:
    address = Address.of(place)
    try:
        tcp = socket.create_server(
            place,
            family=family,
            backlog=_BACKLOG,
            reuse_port=shares,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        advice = "end the other server, or use another port"
        if error.errno != errno.EADDRINUSE:
            advice = "give an address of this machine, and a port from 1024 up"
        cause = os.strerror(error.errno or errno.EINVAL)
        raise OSError(error.errno, f"cannot listen on {address}: {cause}; {advice}") from None
    tcp.setblocking(False)
    return tcp


def _is_ours(fd: int) -> bool:
    # With SOCK_NONBLOCK, Python leaves the descriptor's own mode alone.
    found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    try:
        if found.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        host, port = Address.of(found.getsockname())
        is_tcp = found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        return is_tcp and any(Address(own, port) in _uses for own in (host, *WILDCARDS))
    finally:
        found.detach()


def _after_fork() -> None:
    """A child that kept the sockets would hide the server's death, and hold its port."""
    global _lock
    _lock = threading.RLock()
    if _uses:
        with open(os.devnull) as nothing:
            for fd in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):  # no socket
                    if _is_ours(fd):
                        os.dup2(nothing.fileno(), fd, inheritable=False)
    _uses.clear()


os.register_at_fork(after_in_child=_after_fork)

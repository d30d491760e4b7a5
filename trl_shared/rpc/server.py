"""What `serve` returns. It needs no torch, so `trl-shared serve` starts at once."""

import contextlib
import os
import threading
from functools import partial
from typing import Any

from trl_shared.ring.deadline import Deadline
from trl_shared.ring.ring import Ring
from trl_shared.rpc import fallback
from trl_shared.rpc.directory import Directory
from trl_shared.rpc.service import Service
from trl_shared.rpc.zeromq import access, addresses
from trl_shared.rpc.zeromq.link import AddressLink
from trl_shared.rpc.zeromq.listener import listener_on
from trl_shared.shm.exits import at_exit
from trl_shared.shm.segment import Segment

_NAPS = 5

_open: list["Server"] = []
os.register_at_fork(after_in_child=_open.clear)


class Server:
    """Serves one buffer until it is closed, and keeps that buffer alive meanwhile.

    Attributes:
        address: where it listens, with the port that was chosen for 0. None in a torch RPC group.
    """

    def __init__(self, ring: Ring, defaults: dict[str, Any], directory: Directory) -> None:
        self.address: str | None = None
        self._pid, self._closed, self._closing = os.getpid(), threading.Event(), threading.Lock()
        own = Ring(Segment(ring.segment.path), ring.readonly, ring.kind)
        self._service = Service(own, defaults)
        self._then = contextlib.ExitStack()  # what is done once it has stopped serving
        with contextlib.ExitStack() as undo:
            undo.callback(own.close)
            undo.callback(self._service.parking.close)
            directory.add(self._service)
            undo.callback(directory.remove, self._service)
            self._stop = undo.pop_all()
        _open.append(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Until some process shuts the buffer down, or this server is closed. False on timeout.

        The rows that are left, such as a queue's last, can be read for as long as it stays open.
        """
        deadline = Deadline(timeout)
        while not self._closed.is_set():
            with contextlib.suppress(ValueError):  # closed just now
                if self._service.ring.state().shut_down:
                    break
            if not (nap := deadline.nap(_NAPS)):
                return False
            self._closed.wait(nap)
        return True

    def close(self) -> None:
        """Clients on the network then get `ConnectionError`. Those that map the memory go on."""
        if self._pid != os.getpid():  # a forked child serves nothing
            return
        with self._closing, self._then, self._stop:
            if not self._closed.is_set():
                self._closed.set()
                _open.remove(self)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def on_address(
    ring: Ring, defaults: dict[str, Any], address: Any, token: str | None, encrypt: bool
) -> Server:
    place = addresses.parse(address)
    secret = access.given_token(token) or access.store_token()
    listener = listener_on(place, secret, bool(encrypt))
    try:
        server = Server(ring, defaults, listener.directory)
    except BaseException:
        listener.release()
        raise
    server.address = str(listener.address)
    link = AddressLink(addresses.ways_to(listener.address), secret, bool(encrypt))
    route = ring.id, partial(fallback.reduce, link, server._service.greeting())
    Ring.routes.append(route)
    server._then.callback(listener.release)
    server._then.callback(Ring.routes.remove, route)
    return server


@at_exit
def _close_all() -> None:
    """So that clients hear of a shutdown, and no thread is in ZeroMQ when Python ends."""
    for server in _open[::-1]:
        if server.address:
            server.close()

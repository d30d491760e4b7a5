"""What `serve` returns. It needs no torch, so `trl-shared serve` starts at once."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from trl_shared.net.client import same_host
from trl_shared.net.server.endpoints import endpoint_on
from trl_shared.net.server.listener import Listener
from trl_shared.net.server.router import Router
from trl_shared.net.server.service import server_info
from trl_shared.net.server.workers import MAX_WORKERS, Workers
from trl_shared.net.zeromq import addresses, auth
from trl_shared.net.zeromq.link import AddressLink
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime import resources
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.hooks import at_exit
from trl_shared.runtime.threads import Notifier, uninterrupted
from trl_shared.shm.segment import Segment

_DESCRIPTORS = 4  # to open the buffer and the log, and for each worker

_log = logging.getLogger("trl_shared.server")
_open: list["Server"] = []
os.register_at_fork(after_in_child=_open.clear)


class Server:
    """Serves one buffer until it is closed, and keeps that buffer alive meanwhile.

    Attributes:
        address: where it listens, with the port that was chosen for 0. None in a torch RPC group.
    """

    def __init__(self) -> None:
        self.address: str | None = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._is_closed, self._closed = False, Notifier()
        self._undo = contextlib.ExitStack()

    @classmethod
    def _started(cls, start: Callable[["Server"], None]) -> "Server":
        """After an error or Ctrl-C, nothing is left of it (G8)."""
        server = cls()

        def start_unless_closed() -> None:
            with server._lock:
                if not server._is_closed:
                    _open.append(server)
                    server._undo.callback(_open.remove, server)
                    start(server)

        try:
            uninterrupted(start_unless_closed)
            return server
        except BaseException:
            server.close()
            raise

    def _serve(
        self, ring: LocalRing, defaults: dict[str, Any], endpoint: Router | Listener | Workers
    ) -> None:
        self._ring = LocalRing(Segment(ring.segment.path), ring.readonly, ring.kind)
        self._undo.callback(self._ring.close)
        self._service = self._undo.enter_context(endpoint.serving(self._ring, defaults))

    def wait(self, timeout: float | None = None) -> bool:
        """Until some process shuts the buffer down, or this server is closed. False on timeout.

        The rows that are left, such as a queue's last, can be read for as long as it stays open.
        """
        return self._closed.wait_for(self._is_over, Deadline(timeout))

    def _is_over(self) -> bool:
        try:
            return self._is_closed or bool(self._ring.state().shut_down)
        except ValueError:  # closed just now
            return True

    def close(self) -> None:
        """Clients on the network then get `ConnectionError`. Those that map the memory go on."""
        if self._pid == os.getpid():  # a forked child serves nothing
            uninterrupted(self._close)

    def _close(self) -> None:
        with self._lock, self._undo:
            self._is_closed = True
            self._closed.notify_all()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def in_router(ring: LocalRing, defaults: dict[str, Any], router: Router) -> Server:
    return Server._started(lambda server: server._serve(ring, defaults, router))


def on_address(
    ring: LocalRing,
    defaults: dict[str, Any],
    address: Any,
    token: str | None,
    encrypt: bool,
    workers: int = 1,
) -> Server:
    workers = whole_number("workers", workers, 1, MAX_WORKERS)

    def start(server: Server) -> None:
        place = addresses.parse(address)
        resources.raise_descriptor_limit()
        resources.require(_DESCRIPTORS * (1 + workers), threads=2)
        secret = auth.given_token(token) or auth.store_token()
        endpoint = server._undo.enter_context(endpoint_on(place, secret, bool(encrypt), workers))
        server._serve(ring, defaults, endpoint)
        server.address = str(endpoint.address)
        link = AddressLink(addresses.ways_to(endpoint.address), secret, bool(encrypt))
        route = ring.id, partial(same_host.reduce, link, server_info(ring, defaults))
        LocalRing.routes.append(route)
        server._undo.callback(LocalRing.routes.remove, route)
        what = f"an unnamed {ring.kind}" if ring.name is None else repr(ring.name)
        _log.info("The server at %s started serving %s", server.address, what)
        server._undo.callback(
            _log.info, "The server at %s stopped serving %s", server.address, what
        )

    return Server._started(start)


@at_exit
def _close_all() -> None:
    """So that clients hear of a shutdown, and no thread is in ZeroMQ when Python ends."""
    for server in _open[::-1]:
        if server.address:
            server.close()

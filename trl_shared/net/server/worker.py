"""The program of one of a server's workers."""

import contextlib
import os
import socket
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from trl_shared.net.server.listener import Listener
from trl_shared.net.server.log import Log
from trl_shared.ring.local.ring import LocalRing
from trl_shared.shm.segment import Segment

_LOOK_SECONDS = 0.05


class Order(NamedTuple):
    """A ring to serve."""

    path: Path
    readonly: bool
    kind: str
    defaults: dict[str, Any]


def work(tcp: int, pipe: int, log: int) -> None:
    """Serves the rings of the latest list from its parent, until that sends None, or dies."""
    served: dict[Path, contextlib.ExitStack] = {}
    with Connection(pipe) as parent, contextlib.suppress(EOFError, ConnectionError):
        pid, (token, encrypt) = os.getppid(), parent.recv()
        orders = _next_orders(parent, pid)  # first, so that no client finds its ring missing
        listener = Listener(
            socket.socket(fileno=tcp), token, encrypt, Log(socket.socket(fileno=log))
        )
        try:
            while orders is not None:
                parent.send(_follow(orders, served, listener))
                orders = _next_orders(parent, pid)
        finally:
            _follow([], served, listener)
            listener.close()


def _next_orders(parent: Connection, pid: int) -> Any:
    # The pipe need not end with the parent, whose forked children have it too.
    while not parent.poll(_LOOK_SECONDS):
        if os.getppid() != pid:
            return None
    return parent.recv()


def _follow(
    orders: list[Order], served: dict[Path, contextlib.ExitStack], listener: Listener
) -> Exception | None:
    failure = None
    for path in served.keys() - {order.path for order in orders}:
        served.pop(path).close()
    for order in orders:
        if order.path not in served:
            try:
                served[order.path] = _serve(order, listener)
            except (OSError, ValueError) as error:
                failure = error
    return failure


def _serve(order: Order, listener: Listener) -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        undo.callback((ring := LocalRing(Segment(order.path), order.readonly, order.kind)).close)
        undo.enter_context(listener.serving(ring, order.defaults))
        return undo.pop_all()

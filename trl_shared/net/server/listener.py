"""The server's end. One thread answers every client, and never waits for any."""

import contextlib
import ctypes
import hmac
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np
import zmq
from zmq.backend.cython import _zmq

from trl_shared._native import core
from trl_shared.net.frames import Frame
from trl_shared.net.server.log import Log
from trl_shared.net.server.router import Router
from trl_shared.net.server.service import Service
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.addresses import Address
from trl_shared.net.zeromq.auth import Token
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.packed import Bytes
from trl_shared.runtime import resources

_LINGER_MS = 1000  # for the last replies to leave
_THREADS = 3  # the listener's two, and its first service's
_WARNING_SECONDS = 60  # between two warnings
_FAILED_HANDSHAKE = "refused a client that could not finish the handshake: wrong token"
_FUNCTIONS = (  # in the order of `ZeroMQ` in _native/net/listen.h
    *("msg_init", "msg_init_size", "msg_init_data", "msg_close", "msg_move", "msg_data"),
    *("msg_size", "msg_more", "msg_recv", "msg_send", "send", "getsockopt"),
)

_libzmq = ctypes.CDLL(_zmq.__file__)
core.use_zeromq([ctypes.cast(_libzmq[f"zmq_{f}"], ctypes.c_void_p).value or 0 for f in _FUNCTIONS])


class Listener:
    """It takes over `tcp`, a socket that listens."""

    def __init__(self, tcp: socket.socket, token: Token, encrypt: bool, log: Log) -> None:
        self._services, self._log = Router(), log
        self._credentials = token.credentials(encrypt)
        self._warning_time = -math.inf
        self._is_closing = False
        self._heard: SimpleQueue[None] = SimpleQueue()
        self._removing = threading.Lock()
        resources.require(wire.CONTEXT_DESCRIPTORS + _reserve(), wire.CONTEXT_THREADS + _THREADS)
        with contextlib.ExitStack() as undo:
            self.address = Address.of(tcp.getsockname())
            self._context: zmq.Context[wire.Socket] = zmq.Context()
            undo.callback(self._context.term)

            def new_socket(kind: int) -> wire.Socket:
                return undo.enter_context(wire.new_socket(self._context, kind))

            auth_socket = new_socket(zmq.REP)
            # This comes before the port, as without it ZeroMQ lets everyone in.
            auth_socket.bind("inproc://zeromq.zap.01")
            self._socket = new_socket(zmq.ROUTER)
            token.guard(self._socket, encrypt)
            watched = [auth_socket]
            if encrypt:  # a wrong key then ends the handshake before ZeroMQ asks about it
                self._socket.monitor("inproc://failures", zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
                watched.append(new_socket(zmq.PAIR))
                watched[1].connect("inproc://failures")
            self._socket.bind("inproc://replies")
            self._socket.use_fd = tcp.detach()
            self._socket.bind(f"tcp://{self.address}")

            # A socket belongs to one thread, so the others' replies go through this one.
            self._inner = undo.enter_context(self._context.socket(zmq.DEALER))
            self._inner_lock = threading.Lock()
            self._inner.routing_id = self._inner_id = b"inner" + secrets.token_bytes(16)
            self._inner.connect("inproc://replies")
            undo.pop_all()
        self._thread = threading.Thread(target=self._answer, name="trl_shared server", daemon=True)
        self._thread.start()
        self._admitter = threading.Thread(target=self._watch, args=watched, daemon=True)
        self._admitter.start()

    def _watch(self, auth_socket: wire.Socket, *monitors: wire.Socket) -> None:
        with contextlib.ExitStack() as undo, contextlib.suppress(zmq.ContextTerminated):
            poller = zmq.Poller()
            for each in (auth_socket, *monitors):
                poller.register(undo.enter_context(each), zmq.POLLIN)
            while True:
                for ready, _ in poller.poll():
                    if ready is auth_socket:
                        self._admit(auth_socket)
                    else:
                        ready.recv_multipart()
                        self._tell(logging.WARNING, _FAILED_HANDSHAKE)

    def _admit(self, auth_socket: wire.Socket) -> None:
        """Answers ZeroMQ's question about a new connection (RFC 27)."""
        version, number, _, host, _, *given = auth_socket.recv_multipart()
        is_right = hmac.compare_digest(b"\0".join(given), b"\0".join(self._credentials))
        status = wire.ADMITTED if is_right else wire.REFUSED
        if status == wire.REFUSED:
            self._tell(logging.WARNING, f"refused {host.decode()}: wrong token")
        elif resources.free_descriptors() < _reserve():
            status = wire.FULL
            self._warn_of_refusal()
        else:
            self._tell(logging.INFO, f"accepted a connection from {host.decode()}")
        auth_socket.send_multipart([version, number, b"%d" % status, b"", b"", b""])

    def _tell(self, level: int, event: str) -> None:
        self._log.write(level, f"The server at {self.address} {event}")

    def _warn_of_refusal(self) -> None:
        if time.monotonic() > self._warning_time + _WARNING_SECONDS:
            self._warning_time, limit = time.monotonic(), resources.descriptor_limit()
            self._tell(
                logging.WARNING,
                f"refuses new connections, as it is near its limit of {limit} file descriptors; "
                "raise `ulimit -Hn`, or use fewer clients",
            )

    def _answer(self) -> None:
        socket, services = self._socket, self._services
        peers = np.zeros((core.REMEMBERED_PEERS, core.PEER_BYTES), np.uint8)
        arguments = socket.underlying, self._inner_id, peers.ctypes.data
        while True:
            if request := core.answer_all(services.natives(), *arguments):
                frame = request[1], _array(*request[2:])
                services.answer_later(frame, partial(self._reply, request[0]))
                del request, frame  # a large payload is freed now, not at the next one
            elif peer := socket.recv():
                self._reply(peer, wire.receive(socket))
            elif self._is_closing:
                break
            else:
                self._heard.put(None)
        closing_notice = services.closing_notice()
        for row in peers[peers.any(1)]:
            self._reply(row.tobytes(), closing_notice)
        socket.close(_LINGER_MS)

    def _reply(self, peer: bytes, frame: Frame) -> None:
        """ZeroMQ drops it if that peer has gone, or does not read."""
        if threading.get_ident() == self._thread.ident:
            # Only this makes it notice which earlier replies have left, and so that there is room.
            self._socket.get(zmq.EVENTS)
            self._socket.send(peer, wire.MORE)
            return wire.send(self._socket, frame)
        with self._inner_lock:
            if not self._inner.closed:
                self._inner.send(peer, wire.MORE)
                wire.send(self._inner, frame)

    @contextlib.contextmanager
    def serving(self, ring: LocalRing, defaults: dict[str, Any]) -> Iterator[Service]:
        try:
            with self._services.serving(ring, defaults) as service:
                yield service
        finally:  # the extension must let go of the ring too
            with self._removing:
                with self._inner_lock:
                    self._inner.send(b"")
                self._heard.get()

    def close(self) -> None:
        self._is_closing = True
        with self._inner_lock:
            self._inner.send(b"")
            self._inner.close(-1)
        self._thread.join()
        self._context.term()
        self._admitter.join()


def _array(owner: object, address: int, size: int) -> Bytes | None:
    interface = {"data": (address, False), "shape": (size,), "typestr": "u1", "version": 3}
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface)) if size else None


def _reserve() -> int:
    """The descriptors that no client gets. The buffer's files need some, and ZeroMQ spins on a
    connection that it cannot accept, even if only to refuse it."""
    return min(64, resources.descriptor_limit() // 4)

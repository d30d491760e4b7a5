"""The server's end. One thread answers every client, and never waits for any."""

import contextlib
import errno
import hmac
import logging
import math
import os
import secrets
import socket
import threading
import time
from functools import partial
from typing import Any

import zmq

from trl_shared.net.frames import Frame
from trl_shared.net.server.router import Router
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.addresses import WILDCARDS, Address, resolve
from trl_shared.net.zeromq.auth import Token
from trl_shared.runtime import resources

_REMEMBERED_PEERS = 4096  # how many of the latest connections are remembered, to be told of the end
_LINGER_MS = 1000  # for the last replies to leave
_BACKLOG = 4096
_THREADS = 3  # the listener's two, and its first service's
_WARNING_SECONDS = 60  # between two warnings

_log = logging.getLogger(__name__)
_lock = threading.RLock()
_listeners: dict[Address, "Listener"] = {}


class Listener:
    def __init__(self, family: int, place: Any, token: Token, encrypt: bool) -> None:
        self.router = Router()
        self.users = 0
        self._credentials = token.credentials(encrypt)
        self._warning_time = -math.inf
        resources.require(wire.CONTEXT_DESCRIPTORS + _reserve(), wire.CONTEXT_THREADS + _THREADS)
        with _listen(family, place) as tcp, contextlib.ExitStack() as undo:
            self.address = Address.of(tcp.getsockname())
            self._context: zmq.Context[wire.Socket] = zmq.Context()
            undo.callback(self._context.term)

            def new_socket(kind: int) -> wire.Socket:
                return undo.enter_context(wire.new_socket(self._context, kind))

            auth_socket = new_socket(zmq.REP)
            auth_socket.bind(
                "inproc://zeromq.zap.01"
            )  # before the port: with none, ZeroMQ lets all in
            self._router = new_socket(zmq.ROUTER)
            token.guard(self._router, encrypt)
            self._router.bind("inproc://replies")
            self._router.use_fd = tcp.detach()
            self._router.bind(f"tcp://{self.address}")

            # A socket belongs to one thread, so the others' replies go through this one.
            self._inner = undo.enter_context(self._context.socket(zmq.DEALER))
            self._inner_lock = threading.Lock()
            self._inner.routing_id = self._inner_id = b"inner" + secrets.token_bytes(16)
            self._inner.connect("inproc://replies")
            undo.pop_all()
        self._thread = threading.Thread(target=self._answer, name="trl_shared server", daemon=True)
        self._thread.start()
        self._admitter = threading.Thread(target=self._admit, args=[auth_socket], daemon=True)
        self._admitter.start()

    def _admit(self, auth_socket: wire.Socket) -> None:
        """Answers ZeroMQ's question about each new connection (RFC 27)."""
        with auth_socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, number, _, _, _, *given = auth_socket.recv_multipart()
                is_right = hmac.compare_digest(b"\0".join(given), b"\0".join(self._credentials))
                status = b"200" if is_right else b"400"
                if is_right and resources.free_descriptors() < _reserve():
                    status = b"%d" % wire.FULL
                    self._warn_of_refusal()
                auth_socket.send_multipart([version, number, status, b"", b"", b""])

    def _warn_of_refusal(self) -> None:
        if time.monotonic() > self._warning_time + _WARNING_SECONDS:
            self._warning_time = time.monotonic()
            _log.warning(
                "The server at %s refuses new connections, as it is near its limit of %d file "
                "descriptors; raise `ulimit -Hn`, or use fewer clients",
                self.address,
                resources.descriptor_limit(),
            )

    def _answer(self) -> None:
        router = self._router
        recent: dict[bytes, None] = {}
        while True:
            if (peer := router.recv()) != self._inner_id:
                if recent.pop(peer, True) and len(recent) == _REMEMBERED_PEERS:
                    del recent[next(iter(recent))]
                recent[peer] = None
                self.router.answer_later(wire.receive(router), partial(self._reply, peer))
            elif peer := router.recv():
                self._reply(peer, wire.receive(router))
            else:
                break
        closing_notice = self.router.closing_notice()
        for peer in recent:
            self._reply(peer, closing_notice)
        router.close(_LINGER_MS)

    def _reply(self, peer: bytes, frame: Frame) -> None:
        """ZeroMQ drops it if that peer has gone, or does not read."""
        if threading.get_ident() == self._thread.ident:
            # Only this makes it notice which earlier replies have left, and so that there is room.
            self._router.get(zmq.EVENTS)
            self._router.send(peer, wire.MORE)
            return wire.send(self._router, frame)
        with self._inner_lock:
            if not self._inner.closed:
                self._inner.send(peer, wire.MORE)
                wire.send(self._inner, frame)

    def release(self) -> None:
        with _lock:
            self.users -= 1
            if not self.users:
                del _listeners[self.address]
                with self._inner_lock:
                    self._inner.send(b"")
                    self._inner.close(-1)
                self._thread.join()
                self._context.term()
                self._admitter.join()


def _reserve() -> int:
    """The descriptors that no client gets. The buffer's files need some, and ZeroMQ spins on a
    connection that it cannot accept, even if only to refuse it."""
    return min(64, resources.descriptor_limit() // 4)


def listener_on(address: Address, token: Token, encrypt: bool) -> Listener:
    """This process's, if it listens there already. The caller releases it."""
    family, place = resolve(address)
    address = Address.of(place)
    with _lock:
        listener = _listeners.get(address) or Listener(family, place, token, encrypt)
        if listener._credentials != token.credentials(encrypt):
            raise ValueError(
                f"this process serves on {address} with another token or encrypt=; pass the same, "
                "or use another port"
            )
        _listeners[listener.address] = listener
        listener.users += 1
    return listener


def _listen(family: int, place: Any) -> socket.socket:
    address = Address.of(place)
    try:
        both = address.host == "::"
        tcp = socket.create_server(place, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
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
        return is_tcp and any(Address(own, port) in _listeners for own in (host, *WILDCARDS))
    finally:
        found.detach()


def _after_fork() -> None:
    """A child that kept the sockets would hide the server's death, and hold its port."""
    global _lock
    _lock = threading.RLock()
    if _listeners:
        with open(os.devnull) as nothing:
            for fd in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):  # no socket
                    if _is_ours(fd):
                        os.dup2(nothing.fileno(), fd, inheritable=False)
    _listeners.clear()


os.register_at_fork(after_in_child=_after_fork)

"""The client's end. Each call has a connection to itself, so threads never wait for each other."""

import contextlib
import errno
import os
import secrets
import select
import socket
import threading
import time
import weakref
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from trl_shared.net.frames import FULL, Frame, NoAnswer, Unreachable, check_size
from trl_shared.net.zeromq import auth, wire
from trl_shared.net.zeromq.addresses import Address
from trl_shared.net.zeromq.auth import Token
from trl_shared.runtime import resources
from trl_shared.runtime.hooks import renew_after_fork

_LOOK_MS = 50  # between looks at whether the server has hung up
_NEVER_MS = 1 << 29  # with -1, ZeroMQ drops the replies that came just before a hang-up
_DIAL_SECONDS = 5.0  # for one of several addresses
_DESCRIPTORS = 4  # of a connection: three sockets of ZeroMQ's, and the TCP one
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_EVENTS |= zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
# The start of a greeting in ZeroMQ's protocol (RFC 23). The reply names the server's mechanism.
_HELLO = b"\xff" + bytes(8) + b"\x7f\x03"
_ENCRYPTS = {b"PLAIN": False, b"CURVE": True}


class _Context:
    """The one that this process's clients share."""

    def __init__(self) -> None:
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._context: zmq.Context[wire.Socket] | None = None

    def get(self) -> zmq.Context[wire.Socket]:
        with self._lock:
            if self._context is None:
                resources.require(wire.CONTEXT_DESCRIPTORS, wire.CONTEXT_THREADS)
                context: zmq.Context[wire.Socket] = zmq.Context()
                context.set(zmq.MAX_SOCKETS, 1 << 14)
                context.socket(zmq.PAIR).close()  # this starts its threads, while there is room
                self._context = context
            return self._context


_context = _Context()


class _Connection:
    """It never connects again by itself, as it would then send a request that was given up."""

    def __init__(self, address: Address, token: Token, encrypt: bool) -> None:
        self.socket = wire.new_socket(_context.get(), zmq.DEALER)
        name = f"inproc://{secrets.token_hex(8)}"
        self.socket.monitor(name, _EVENTS)
        self.events = self.socket.context.socket(zmq.PAIR)
        self.events.connect(name)
        self._news, self._is_over = select.poll(), False
        self._news.register(self.events.fileno(), select.POLLIN)
        self.close = weakref.finalize(self, _close, os.getpid(), self.socket, self.events)
        self.close.atexit = False  # a thread may still be using it
        self.socket.reconnect_ivl, self.socket.ipv6 = _NEVER_MS, ":" in address.host
        self.socket.rcvtimeo = self.socket.sndtimeo = _LOOK_MS
        token.present(self.socket, encrypt)
        self.socket.connect(f"tcp://{address}")

    def next_event(self, seconds: float) -> tuple[int | None, int]:
        """Its kind and its value."""
        if not self.events.poll(round(1000 * max(0, seconds))):
            return None, 0
        event = recv_monitor_message(self.events)
        self._is_over = bool(self.events.poll(0))  # only now is the next event news
        return event["event"], event["value"]

    def is_over(self) -> bool:
        """Asking ZeroMQ is slow, so first asks the kernel whether it has any news."""
        self._is_over |= bool(self._news.poll(0) and self.events.poll(0))
        return self._is_over

    def last_words(self) -> Frame | None:
        return wire.receive(self.socket) if self.socket.poll(0) else None


def _close(pid: int, dealer: wire.Socket, events: wire.Socket) -> None:
    if pid == os.getpid():
        dealer.monitor(None, 0)  # or ZeroMQ's thread blocks on reporting to nobody
        events.close(0)
        dealer.close()


class AddressLink:
    """The way to one server.

    Args:
        ways: the addresses at which it may be found.
        token: None for the stored one, which a server that has yet to start may make.
        encrypt: whether to refuse a server that does not.
    """

    reconnects = True

    def __init__(self, ways: list[Address], token: Token | None, encrypt: bool) -> None:
        self._ways, self._token, self._encrypt = ways, token, encrypt
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._idle: list[_Connection] = []

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return AddressLink, (self._ways, self._token, self._encrypt)

    def __str__(self) -> str:
        return f"the server at {' or '.join(map(str, self._ways))}"

    def call(self, frame: Frame, timeout: float, may_wait: bool) -> Frame:
        check_size(0 if frame[1] is None else frame[1].size)
        end = time.monotonic() + timeout
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(end)
        try:
            reply = self._exchange(connection, frame, end)
        except BaseException:  # its late reply must not pass for that of the next request
            connection.close()
            raise
        self._idle.append(connection)
        return reply

    def _exchange(self, connection: _Connection, frame: Frame, end: float) -> Frame:
        is_sent, is_over = False, connection.is_over()
        while not is_over:
            try:
                if not is_sent:
                    wire.send(connection.socket, frame)
                    is_sent = True
                return wire.receive(connection.socket)
            except zmq.Again:
                is_over = connection.is_over()
            if time.monotonic() > end and not is_over:
                raise TimeoutError(f"{self} did not answer in time; is it paused or cut off?")
        if reply := connection.last_words():
            return reply
        self.close()  # the idle connections were to the same server
        raise (NoAnswer if is_sent else Unreachable)(f"{self} has died, or hung up")

    def _connect(self, end: float) -> _Connection:
        # A CURVE server hangs up on a wrong key, as one that dies does. That one is gone next time.
        for _ in range(3):
            resources.require(_DESCRIPTORS)
            address, encrypts = self._find(end)
            if self._encrypt and not encrypts:
                raise self._refusal("does not encrypt; serve with encrypt=True")
            self._token = self._token or auth.stored_token()
            try:
                connection = _Connection(address, self._token, encrypts)
            except zmq.ZMQError as error:
                if resources.is_out_of_descriptors(error):  # another thread was quicker
                    raise resources.out_of_descriptors() from None
                raise
            event, status = connection.next_event(end - time.monotonic())
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._encrypt = encrypts  # and so never goes back to plain text
                return connection
            connection.close()
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                if status == wire.FULL:
                    raise Unreachable(f"{self} {FULL}")
                break
            if event != zmq.EVENT_DISCONNECTED or not encrypts:
                raise Unreachable(f"{self} did not finish connecting; is it paused or cut off?")
        raise self._refusal(f"refused the token; pass its token=, or set {auth.VARIABLE}")

    def _find(self, end: float) -> tuple[Address, bool]:
        """The address that answers, as numbers, and whether the server there encrypts."""
        for way in self._ways:
            seconds = max(0.01, (end - time.monotonic()) / len(self._ways))
            seconds = min(seconds, _DIAL_SECONDS) if len(self._ways) > 1 else seconds
            try:
                with socket.create_connection(way, seconds) as probe, probe.makefile("rb") as reply:
                    probe.sendall(_HELLO)
                    address, mechanism = Address.of(probe.getpeername()), reply.read(32)[12:17]
                if mechanism in _ENCRYPTS:
                    self._ways = [way, *(other for other in self._ways if other != way)]
                    return address, _ENCRYPTS[mechanism]
                cause = "what listens there is no trl_shared server"
            except OSError as error:
                cause = error.strerror or "no answer"
        raise Unreachable(
            f"{self} cannot be reached ({cause}); serve on an address that this machine can reach"
        )

    def _refusal(self, what: str) -> PermissionError:
        return PermissionError(errno.EACCES, f"{self} {what}")

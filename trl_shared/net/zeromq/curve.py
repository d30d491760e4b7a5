"""An encrypted connection, which goes through libzmq."""

import os
import secrets
import select
import threading
import time
import weakref

import zmq
from zmq.utils.monitor import recv_monitor_message

from trl_shared.net.frames import Payload, Reply
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.addresses import Address
from trl_shared.net.zeromq.auth import Token
from trl_shared.ring import packed
from trl_shared.runtime import resources
from trl_shared.runtime.hooks import renew_after_fork

_DESCRIPTORS = 4  # three sockets of ZeroMQ's, and the TCP one
_NEVER_MS = 1 << 29  # with -1, ZeroMQ drops the replies that came just before a hang-up
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_EVENTS |= zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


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


class CurveConnection:
    """It never connects again by itself, as it would then send a request that was given up."""

    def __init__(self, address: Address) -> None:
        resources.require(_DESCRIPTORS)
        self._address = address
        try:
            self._socket = wire.new_socket(_context.get(), zmq.DEALER)
            self._socket.monitor(name := f"inproc://{secrets.token_hex(8)}", _EVENTS)
            self._events = self._socket.context.socket(zmq.PAIR)
        except zmq.ZMQError as error:
            if resources.is_out_of_descriptors(error):  # another thread was quicker
                raise resources.out_of_descriptors() from None
            raise
        self._events.connect(name)
        self._news, self._has_hung_up = select.poll(), False
        self._news.register(self._events.fileno(), select.POLLIN)
        self.close = weakref.finalize(self, _close, os.getpid(), self._socket, self._events)
        self.close.atexit = False  # a thread may still be using it

    def log_in(self, token: Token, end: float) -> int | None:
        """Returns the server's status, or None if it gave none."""
        self._socket.reconnect_ivl, self._socket.ipv6 = _NEVER_MS, ":" in self._address.host
        self._socket.rcvtimeo = self._socket.sndtimeo = wire.LOOK_MS
        token.present(self._socket, encrypt=True)
        self._socket.connect(f"tcp://{self._address}")
        if not self._events.poll(round(1000 * max(0, end - time.monotonic()))):
            return None
        event = recv_monitor_message(self._events)
        self._has_hung_up = bool(self._events.poll(0))  # only now is the next event news
        statuses: dict[int, int] = {
            zmq.EVENT_HANDSHAKE_SUCCEEDED: wire.ADMITTED,
            zmq.EVENT_HANDSHAKE_FAILED_AUTH: event["value"],
            zmq.EVENT_DISCONNECTED: wire.PERHAPS_REFUSED,
        }
        return statuses.get(event["event"])

    def exchange(
        self, header: bytes, payload: Payload, into: packed.Pieces | None, end: float
    ) -> Reply:
        is_sent, is_over = False, self._is_over()
        while not is_over:
            try:
                if not is_sent:
                    wire.send(self._socket, (header, packed.joined(payload)))
                    is_sent = True
                return wire.receive(self._socket)
            except zmq.Again:
                is_over = self._is_over()
            if time.monotonic() > end and not is_over:
                raise wire.Late()
        if self._socket.poll(0):  # its last words
            return wire.receive(self._socket)
        raise wire.HungUp(is_sent)

    def _is_over(self) -> bool:
        """Asking ZeroMQ is slow, so first asks the kernel whether it has any news."""
        self._has_hung_up |= bool(self._news.poll(0) and self._events.poll(0))
        return self._has_hung_up


def _close(pid: int, dealer: wire.Socket, events: wire.Socket) -> None:
    if pid == os.getpid():
        dealer.monitor(None, 0)  # or ZeroMQ's thread blocks on reporting to nobody
        events.close(0)
        dealer.close()

"""A connection that speaks ZeroMQ's protocol (RFC 23 and 24) itself, on a TCP socket.

libzmq would copy each batch, and pass each message through a thread of its own.
"""

import contextlib
import socket
import struct
import time

import numpy as np

from trl_shared._native import core
from trl_shared.net.frames import Begun, Payload, Reply
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.auth import Token
from trl_shared.ring import packed
from trl_shared.runtime.tasks import outcome_of

# The start of a greeting. The server answers it with the whole of its own.
_SIGNATURE = b"\xff" + bytes(8) + b"\x7f\x03"
_REST_OF_GREETING = b"\0PLAIN".ljust(53, b"\0")
_MECHANISM = slice(12, 17)
_COMMAND = b"\x04"
_PROPERTIES = b"\x0bSocket-Type" + (6).to_bytes(4, "big") + b"DEALER"
_LOOK = struct.pack("ll", 0, 1000 * wire.LOOK_MS)
_TCP_OPTIONS = {
    socket.TCP_NODELAY: True,
    socket.TCP_KEEPIDLE: wire.IDLE_SECONDS,
    socket.TCP_KEEPINTVL: wire.PROBE_SECONDS,
    socket.TCP_KEEPCNT: wire.PROBES,
}
_UNSENT, _UNANSWERED, _LATE, _ANSWERED = range(4)


class _SelfClosingSocket(socket.socket):
    """Closes without a warning when it is dropped. It does so in C, which Ctrl-C cannot skip."""

    __slots__ = ()
    __del__ = socket.SocketType.close


class PlainConnection:
    def __init__(self, tcp: socket.socket) -> None:
        tcp.__class__ = _SelfClosingSocket
        self._tcp, self._fd, self.close = tcp, tcp.fileno(), tcp.close

    def greet(self) -> bytes:
        """Returns the name of the server's mechanism."""
        self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for option, value in _TCP_OPTIONS.items():  # now, or logging in waits for a delayed ACK
            self._tcp.setsockopt(socket.IPPROTO_TCP, option, value)
        self._tcp.sendall(_SIGNATURE)
        return self._read(len(_SIGNATURE + _REST_OF_GREETING))[_MECHANISM]

    def log_in(self, token: Token, end: float) -> int | None:
        """Returns the server's status, or None if it gave none."""
        _, *secret = token.credentials(encrypt=False)
        try:
            self._tcp.settimeout(max(0.01, end - time.monotonic()))
            self._tcp.sendall(_REST_OF_GREETING)
            reply = self._command(b"HELLO", b"".join(map(_counted, secret)))
            if reply != _counted(b"WELCOME"):  # libzmq misspells its "ERROR"
                return int(reply[-3:])
            if not self._command(b"INITIATE", _PROPERTIES).startswith(_counted(b"READY")):
                return None
        except (OSError, ValueError):
            return None
        self._tcp.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._tcp.setsockopt(socket.SOL_SOCKET, option, _LOOK)
        return wire.ADMITTED

    def _command(self, name: bytes, body: bytes) -> bytes:
        self._tcp.sendall(_COMMAND + _counted(_counted(name) + body))
        _, size = self._read(2)
        return self._read(size)

    def _read(self, size: int) -> bytes:
        """Fewer if the server hangs up."""
        data = b""
        while len(data) < size and (more := self._tcp.recv(size - len(data))):
            data += more
        return data

    def exchange(
        self, header: bytes, payload: Payload, into: packed.Pieces | None, end: float
    ) -> Reply:
        start = wire.start_of(header)
        progress, start, data = core.exchange(self._fd, start, payload, into, packed.reused, end)
        if progress == _ANSWERED:
            return wire.header_in(start), data
        raise wire.Late() if progress == _LATE else wire.HungUp(progress == _UNANSWERED)

    def begin(self, header: bytes, size: int, into: packed.Pieces, owner: object) -> Begun:
        """The result takes the time at which to give up. Once it is dropped, the task ends."""
        reply = np.empty(len(wire.start_of(bytes(size))), np.uint8)
        task = core.begin_exchange(self._fd, wire.start_of(header), reply, into, (self, owner))

        def finish(end: float) -> bytes | None:
            if (outcome := outcome_of(task, end)) == core.BLOCKED:
                raise wire.Late()
            if outcome == core.NOTHING:  # the server has spoken, so nothing is sent again
                with contextlib.suppress(wire.HungUp):
                    return self.exchange(header, None, None, end)[0]
            return wire.header_in(reply.tobytes()) if outcome == core.DONE else None

        return finish


def _counted(text: bytes) -> bytes:
    return bytes([len(text)]) + text

"""A frame as one message. Its first part is the header's length and the header, as in every
version, and its second is the payload."""

import numpy as np
import zmq
from zmq.utils.garbage import gc

from trl_shared._native import core
from trl_shared.net.frames import MAX_PAYLOAD, Frame
from trl_shared.ring.packed import Bytes
from trl_shared.runtime import resources
from trl_shared.runtime.threads import gets_signals, uninterrupted

Socket = zmq.Socket[bytes]

MORE = int(zmq.SNDMORE)  # pyzmq's enums are slow
_BYTES_WORTH_LENDING = 256 << 10  # ZeroMQ gives back what it borrows through one more thread
_BYTES_WORTH_A_THREAD = 4 << 20  # the main thread needs yet another to lend; see _lend
_LENGTH_BYTES = 4
LOOK_MS = 50  # between a waiting client's looks at its timeout and its signals

# What a context takes once it has a socket, with a few descriptors for its first sockets.
CONTEXT_DESCRIPTORS, CONTEXT_THREADS = 12, 2
# How a handshake ends. A CURVE server hangs up on a wrong key, as one that dies does.
ADMITTED, REFUSED, FULL, PERHAPS_REFUSED = 200, 400, 500, -1

# A peer whose machine has gone is forgotten after about a minute.
IDLE_SECONDS, PROBE_SECONDS, PROBES = 30, 5, 6

_OPTIONS = {
    zmq.MAXMSGSIZE: MAX_PAYLOAD,
    # Our clients have one request under way on a connection. This bounds what others can queue.
    zmq.SNDHWM: 4,
    zmq.RCVHWM: 4,
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: IDLE_SECONDS,
    zmq.TCP_KEEPALIVE_INTVL: PROBE_SECONDS,
    zmq.TCP_KEEPALIVE_CNT: PROBES,
    zmq.LINGER: 0,
}


class Late(Exception):
    pass


class HungUp(Exception):
    def __init__(self, is_sent: bool) -> None:
        self.is_sent = is_sent


def new_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    for option, value in _OPTIONS.items():
        socket.set(option, value)
    return socket


def start_of(header: bytes) -> bytes:
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def header_in(start: bytes) -> bytes:
    return start[_LENGTH_BYTES:]


def send(socket: Socket, frame: Frame) -> None:
    header, payload = frame
    start = start_of(header)
    if payload is None or not payload.size:
        socket.send(start)
    else:
        is_small = payload.size < (
            _BYTES_WORTH_A_THREAD if gets_signals() else _BYTES_WORTH_LENDING
        )
        rest = payload.data if is_small else uninterrupted(lambda: _lend(payload))
        socket.send(start, MORE)
        socket.send(rest)


def _lend(payload: Bytes) -> "zmq.Frame | memoryview":
    """Ctrl-C in here can make pyzmq take its thread for dead, and then hang on starting another."""
    if not gc.is_alive():  # that thread has a context of its own
        try:
            resources.require(CONTEXT_DESCRIPTORS, CONTEXT_THREADS + 1)
        except OSError:
            return payload.data
    return zmq.Frame(payload.data, copy=False)


def receive(socket: Socket) -> Frame:
    part = socket.recv(0, False)
    start, payload = part.bytes, None
    while part.more:  # of more than two, the last counts
        payload = np.frombuffer((part := socket.recv(0, False)).buffer, np.uint8)
    if payload is not None and core.address_of(payload) % 8:  # ZeroMQ aligns only long parts
        payload = payload.copy()
    return header_in(start), payload

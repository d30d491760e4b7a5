"""A frame as one message: its header's length, its header, and its payload."""

import numpy as np
import zmq
from zmq.utils.garbage import gc

from trl_shared.net.frames import MAX_PAYLOAD, Frame
from trl_shared.ring.packed import Bytes
from trl_shared.runtime import resources
from trl_shared.runtime.threads import gets_signals, uninterrupted

Socket = zmq.Socket[bytes]

MORE = int(zmq.SNDMORE)  # pyzmq's enums are slow
_BYTES_WORTH_LENDING = 256 << 10  # ZeroMQ gives back what it borrows through one more thread
_BYTES_WORTH_A_THREAD = 4 << 20  # the main thread needs yet another to lend; see _lend
# A longer payload is a part of its own, which ZeroMQ receives into aligned memory.
_INLINE_BYTES = 32 << 10
_LENGTH_BYTES = 4

# What a context takes once it has a socket, with a few descriptors for its first sockets.
CONTEXT_DESCRIPTORS, CONTEXT_THREADS = 12, 2
FULL = 500  # the status with which a server that is short of descriptors ends a handshake

_OPTIONS = {
    zmq.MAXMSGSIZE: MAX_PAYLOAD,
    # Our clients have one request under way on a connection. This bounds what others can queue.
    zmq.SNDHWM: 4,
    zmq.RCVHWM: 4,
    # A peer whose machine has gone is forgotten after about a minute.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 6,
    zmq.LINGER: 0,
}


def new_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    for option, value in _OPTIONS.items():
        socket.set(option, value)
    return socket


def send(socket: Socket, frame: Frame) -> None:
    header, payload = frame
    start = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    if payload is None:
        socket.send(start)
    elif payload.size <= _INLINE_BYTES:
        socket.send(start + payload.data)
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
    start, rest = part.bytes, None
    while part.more:  # of more than two, the last counts
        rest = (part := socket.recv(0, False)).buffer
    end = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if rest is None and len(start) > end:
        rest = memoryview(bytearray(start[end:]))  # aligned, and the receiver's to keep
    return start[_LENGTH_BYTES:end], None if rest is None else np.frombuffer(rest, np.uint8)

"""A frame is one message of two parts: its header, and its payload or nothing."""

import numpy as np
import zmq

from trl_shared.rpc.frames import MAX_PAYLOAD, Frame

Socket = zmq.Socket[bytes]

MORE = int(zmq.SNDMORE)  # pyzmq's enums are slow
_BYTES_WORTH_LENDING = 256 << 10  # ZeroMQ gives back what it borrows through one more thread
_SHARED_BYTES = 8192  # a part up to this size may lie at any address, in a buffer with others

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
    socket.send(header, MORE)
    if payload is None:
        socket.send(b"")
    else:
        socket.send(payload.data, 0, payload.size < _BYTES_WORTH_LENDING)


def receive(socket: Socket) -> Frame:
    """A message of another shape comes out as a frame with no header."""
    header = part = socket.recv(0, False)
    parts = 1
    while part.more:
        part, parts = socket.recv(0, False), parts + 1
    if parts != 2:
        return b"", None
    payload = np.frombuffer(part.buffer, np.uint8)
    return header.bytes, payload.copy() if payload.size <= _SHARED_BYTES else payload

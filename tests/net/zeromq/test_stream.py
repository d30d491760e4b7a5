"""The client's own reading and writing of ZeroMQ's messages."""

import contextlib
import socket
import time

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.net.zeromq.conftest import connect
from tests.processes import DEADLINE
from trl_shared import SharedReplayBuffer
from trl_shared._native import core
from trl_shared.net import frames
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.auth import given_token
from trl_shared.ring import packed

SIZES = [3, 0, 70]


def part(data, has_more, is_long=False):
    is_long |= len(data) > 255
    return bytes([has_more + 2 * is_long]) + len(data).to_bytes(1 + 7 * is_long, "big") + data


def received(sent):
    """What a client makes of these bytes: the parts, or None; and its pieces' memory."""
    memory = np.full(200, 7, np.uint8)
    into = packed.Pieces([memory.ctypes.data + 8, 0, memory.ctypes.data + 64], SIZES)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(sent)
        theirs.shutdown(socket.SHUT_WR)
        end = time.monotonic() + DEADLINE
        progress, start, payload = core.exchange(
            ours.fileno(), b"?", None, into, packed.reused, end
        )
    assert set(np.delete(memory, np.r_[8:11, 64:134])) == {7}
    if payload is into:
        payload = packed.pack(*into)
    return (start, packed.given(payload).tobytes()) if progress == 3 else None


@settings(max_examples=200)
@given(st.binary(max_size=600), st.binary(max_size=300) | st.just(bytes(192)), st.data())
def test_whole_message_is_read_and_a_cut_one_is_not(start, payload, data):
    is_long = data.draw(st.booleans())
    payload = bytes(192) if len(payload) == 192 else payload  # its padding is not kept
    message = part(start, bool(payload), is_long) + part(payload, False, is_long) * bool(payload)
    assert received(message) == (start, payload)
    assert received(message[: data.draw(st.integers(0, len(message) - 1))]) is None


@settings(max_examples=500)
@given(st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, 64, 192, 255]), max_size=300))
def test_any_bytes_stay_within_the_pieces(sent):
    parts = received(bytes(sent))
    assert parts is None or sum(map(len, parts)) < len(sent)


def test_more_columns_than_one_system_call_takes(serve):
    rb = connect(serve(SharedReplayBuffer(4)).address)
    row = {f"k{n}": np.full(n % 3 + 1, n, np.int16) for n in range(700)}
    rb.add(row)
    for found in (rb.sample(2)[1], rb[0]):
        assert all(found[key].tolist() == value.tolist() for key, value in row.items())


def test_client_of_the_first_release_is_told_this_version(serve):
    hello = b'TRLS\x01\x00["hello",null,0,null,["buffer"]]'
    with zmq.Context() as context, context.socket(zmq.DEALER) as old:
        old.linger, old.rcvtimeo = 0, 1000 * DEADLINE
        given_token(None).present(old, False)
        old.connect(f"tcp://{serve().address}")
        old.send(len(hello).to_bytes(4, "little") + hello)
        start = old.recv()
    assert start[:10] == (len(start) - 4).to_bytes(4, "little") + b"TRLS\x02\x00"


def test_server_of_the_first_release_is_refused_with_both_versions(processes):
    def answer(port):
        with zmq.Context() as context, contextlib.ExitStack() as sockets:
            gate, old = (sockets.enter_context(context.socket(k)) for k in (zmq.REP, zmq.ROUTER))
            gate.bind("inproc://zeromq.zap.01")
            old.plain_server, old.use_fd = True, tcp.fileno()
            old.bind(f"tcp://127.0.0.1:{port}")
            gate.send_multipart([*gate.recv_multipart()[:2], b"200", b"", b"", b""])
            reply = wire.start_of(b'TRLS\x01\x00[2,null,["ConnectionError","no"]]')
            old.send_multipart([old.recv_multipart()[0], reply])

    with socket.create_server(("127.0.0.1", 0)) as tcp:
        processes.start(answer, port := tcp.getsockname()[1])
        with pytest.raises(frames.WrongVersion, match=r"version 1 .* version 2"):
            connect(port)

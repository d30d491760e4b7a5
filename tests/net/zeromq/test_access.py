"""G9: who gets in, what they can see, and what a bad message does."""

import contextlib
import os
import pickle
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zmq

import trl_shared
from tests.net.zeromq.conftest import connect
from tests.net.zeromq.relay import Relay
from tests.processes import DEADLINE
from tests.replay.rows import batch, ids_in
from trl_shared.net import frames
from trl_shared.net.zeromq import wire
from trl_shared.net.zeromq.auth import given_token

SECRET = "correct horse battery staple"
HELLO = frames.request_header("hello", b"", 0, [None, ["buffer"]])


def listening(pid):
    sockets = {os.readlink(fd)[8:-1] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6", "udp", "udp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[9] in sockets and row[3] in ("0A", "07")]


def test_it_listens_on_the_given_address_alone(command):
    served = command("run", "--max-size=8")
    port = int(served.address.removeprefix("127.0.0.1:"))
    assert listening(served.process.pid) == [f"0100007F:{port:04X}"]
    served.kill()
    served.address = f"127.0.0.2:{port}"
    served.start()
    assert listening(served.process.pid) == [f"0200007F:{port:04X}"]


@pytest.mark.parametrize("encrypt", [False, True])
def test_wrong_token_is_refused(serve, encrypt):
    server = serve(token=SECRET, encrypt=encrypt)
    for options in ({}, {"token": "wrong", "transport": "auto"}):
        with pytest.raises(PermissionError, match="refused the token"):
            connect(server.address, **options)
    assert len(connect(server.address, token=SECRET)) == 0


@pytest.mark.parametrize("encrypt", [False, True])
def test_plain_zeromq_socket_gets_no_answer(serve, encrypt):
    address = serve(encrypt=encrypt).address
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(f"tcp://{address}")
        wire.send(stranger, (HELLO, None))
        assert not stranger.poll(300)


@pytest.mark.parametrize("encrypt", [False, True])
def test_encryption_hides_the_rows_and_the_token_never_shows(serve, encrypt, capfd):
    server = serve(token=SECRET, encrypt=encrypt)
    with Relay(server.address) as relay:
        rb = connect(relay.address, token=SECRET)
        rb.add({"note": np.frombuffer(b"a private row", np.uint8).copy()})
    assert (b"a private row" in relay.seen) != encrypt
    session = rb.storage._rows.store.session
    shown = f"{rb} {rb!r} {vars(server)} {vars(session)} {vars(session.link)} {capfd.readouterr()}"
    assert SECRET not in shown + relay.seen.decode("latin1")


def test_client_that_wants_encryption_or_has_had_it_refuses_plain_text(serve):
    server = serve(rb := trl_shared.SharedReplayBuffer(8), encrypt=True)
    client = connect(server.address)
    server.close()
    serve(rb, server.address)
    for call in (lambda: len(client), lambda: connect(server.address, encrypt=True)):
        with pytest.raises(PermissionError, match="does not encrypt"):
            call()


def test_default_token_is_a_private_file(serve, monkeypatch, tmp_path):
    other = serve().address
    monkeypatch.delenv("TRL_SHARED_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(PermissionError, match="no token here"):
        connect(other)
    first, file = serve().address, tmp_path / "trl_shared/token"
    assert len(connect(first)) == len(connect(serve().address, token=file.read_text().strip())) == 0
    assert (os.listdir(file.parent), file.stat().st_mode & 0o777) == (["token"], 0o600)
    file.chmod(0o644)
    with pytest.raises(PermissionError, match="others can read"):
        serve()


def test_bad_messages_are_refused_and_the_server_goes_on(command, tmp_path):
    served = command("run", "--max-size=8")
    (rb := connect(served.address)).add(batch(1))

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    key = frames.key_of(rb.storage._rows.store.id)
    append = frames.request_header("append_one", key, 0, [3, 1, 1, -1, False, 0, 0])
    headers = pickle.dumps(Code()), HELLO + b" " * frames.MAX_HEADER, append
    messages = [[len(header).to_bytes(4, "little") + header, b"short"] for header in headers]
    messages += [[b""], [HELLO], [b"", b"", b""]]
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, 1000 * DEADLINE
        given_token(None).present(peer, False)
        peer.connect(f"tcp://{served.address}")
        for message in messages:
            peer.send_multipart(message)
            assert frames.parse_reply(wire.receive(peer)[0])[0] == frames.ERROR
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"PLAIN".ljust(52, b"\0")
    too_long = greeting + b"\x06" + (frames.MAX_PAYLOAD + 1).to_bytes(8, "big")
    for junk in (b"GET / HTTP/1.1\r\n\r\n", too_long):
        raw = socket.create_connection(served.address.split(":"), 10)
        with raw, contextlib.suppress(ConnectionResetError):
            raw.sendall(junk)
            while raw.recv(4096):  # until it hangs up, long before its own 30 s for a handshake
                pass
    assert ids_in(rb[:]) == [1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_server_stops_reading_a_sample_that_it_cannot_send(command):
    served = command("run", "--max-size=8")
    (rb := connect(served.address)).extend({"text": ["x" * (4 << 20)]})
    with pytest.raises(ValueError, match="use smaller batches"):
        rb.sample(300_000)
    status = Path(f"/proc/{served.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) << 10 < 3 * frames.MAX_PAYLOAD
    assert len(rb.sample(2)) == 2


@pytest.mark.parametrize("bad", ["", "host", "host:", "a:b:1", "ipc:///tmp/x", 70_000, -1, 1.5, []])
def test_bad_address(serve, bad):
    for call in (lambda: serve(address=bad), lambda: connect(bad)):
        with pytest.raises((TypeError, ValueError), match="host:port"):
            call()


def test_address_that_is_taken(serve, command):
    with pytest.raises(OSError, match="use another port"):
        serve(address=command("run", "--max-size=8").address)
    with pytest.raises(ValueError, match="another token"):
        serve(address=serve().address, token="other")


def test_command_ends_cleanly_and_explains_itself(command):
    served = command("run", "--max-size=8")
    served.process.terminate()
    assert served.process.wait(DEADLINE) == 0
    arguments = [*served.process.args[:2], "absent", "0"]
    failed = subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "pass --max-size" in failed.stderr

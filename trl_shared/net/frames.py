"""What crosses the network: a binary header, and perhaps packed bytes.

docs/format.md lists the requests. Nothing in a frame is pickled or run.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trl_shared._native import core
from trl_shared.ring import errors
from trl_shared.ring.packed import Bytes, Pieces
from trl_shared.shm.records import MAX_RECORD_BYTES

VERSION = core.FRAME_VERSION
MAX_PAYLOAD = core.MAX_PAYLOAD
MAX_HEADER = MAX_RECORD_BYTES + 4096  # room for any schema
LONGEST_WAIT = 0.5  # seconds for which a server keeps a request before it says "later"

OK, LATER, ERROR, CLOSING = range(4)
ENDED = "the buffer has been shut down, and is no longer served"
FULL = "has no file descriptors to spare; raise `ulimit -n` there, or use fewer clients"

Frame = tuple[bytes, Bytes | None]
Payload = Bytes | Pieces | None
Reply = tuple[bytes, Payload]
Into = Callable[[], Pieces] | None  # allocates the pieces for a reply's payload
# Waits at most so many seconds for a reply, and returns its header; or None if it is lost.
Begun = Callable[[float], bytes | None]

_MAGIC = b"TRLS"
_PREFIX = _MAGIC + VERSION.to_bytes(2, "little")
_REQUEST = struct.Struct("<6sH16sd")  # the prefix, its kind, the ring's key and the wait
_REPLY = struct.Struct("<6sH8Q")  # the prefix, the status and the ring's state
_NO_STATE = [0] * 8
# Those that the extension answers have a kind and binary arguments, as in _native/net/answer.c.
# The others are of kind 0, and give their name and arguments in JSON.
_BINARY = {"append_one": (1, struct.Struct("<3Qq3Q")), "uniform": (2, struct.Struct("<3Q"))}
_BY_KIND = {kind: (name, arguments) for name, (kind, arguments) in _BINARY.items()}
_encode, _decode = json.JSONEncoder(separators=(",", ":")).encode, json.JSONDecoder().raw_decode


class Link(Protocol):
    """A transport's way to one server. It pickles, and its `str` names the server."""

    reconnects: bool  # whether a call that failed may succeed later

    @property
    def can_begin(self) -> bool: ...

    def call(
        self, header: bytes, payload: Payload, into: Into, timeout: float, may_wait: bool
    ) -> Reply:
        """Returns the reply, or raises `ConnectionError` or `TimeoutError`. Answers Ctrl-C.

        It may put a payload of the right size `into` those pieces, and then returns them for it.
        A link that cannot has them allocated while it waits.
        """

    def begin(self, header: bytes, size: int, into: Pieces, owner: object) -> "Begun | None":
        """Starts a call whose reply should have a header of that size, and fill those pieces.

        It keeps their `owner` alive. None if it cannot just now.
        """

    def close(self) -> None: ...


class Unsent(ConnectionError):
    """The request never left this process, so it has certainly changed nothing."""


class NoAnswer(ConnectionError, TimeoutError):
    """The server is down or cut off. A client that waits for it cannot tell which."""


class Unreachable(Unsent, NoAnswer):
    pass


class WrongVersion(ConnectionError):
    pass


# By their names on the wire. Subclasses come before their bases.
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(errors.Conflict, errors.DeadSlot, errors.ReceiptExpired, errors.Limited),
        *(errors.NoRows, errors.Outgrown, errors.ShutDown),
        *(NoAnswer, ConnectionError, TimeoutError, OSError),
        *(IndexError, KeyError, MemoryError, TypeError, ValueError, RuntimeError),
    )
}


def key_of(ring_id: str) -> bytes:
    return hashlib.sha256(ring_id.encode()).digest()[:16]


def request_header(name: str, key: bytes, wait: float, arguments: Sequence[Any]) -> bytes:
    if binary := _BINARY.get(name):
        return _REQUEST.pack(_PREFIX, binary[0], key, wait) + binary[1].pack(*arguments)
    return _REQUEST.pack(_PREFIX, 0, key, wait) + _encode([name, *arguments]).encode()


def parse_request(header: bytes) -> tuple[str, bytes, float, Sequence[Any]]:
    _check(header)
    (_, kind, key, wait), rest = _REQUEST.unpack_from(header), header[_REQUEST.size :]
    if kind:
        name, binary = _BY_KIND[kind]
        return name, key, wait, binary.unpack(rest)
    name, *arguments = _decode(rest.decode())[0]
    return name, key, wait, arguments


def reply_header(status: int, result: Any, state: Sequence[int] = _NO_STATE) -> bytes:
    return _REPLY.pack(_PREFIX, status, *state) + _encode(result).encode()


def parse_reply(header: bytes) -> tuple[int, list[int], Any]:
    _check(header)
    _, status, *state = _REPLY.unpack_from(header)
    return status, state, _decode(header[_REPLY.size :].decode())[0]


def _check(header: bytes) -> None:
    if len(header) > MAX_HEADER:
        raise ValueError(f"a header has at most {MAX_HEADER:,} bytes, not {len(header):,}")
    if header.startswith(_PREFIX):
        return
    if not header.startswith(_MAGIC):
        raise ValueError("this is no frame of trl_shared")
    theirs = int.from_bytes(header[len(_MAGIC) : len(_PREFIX)], "little")
    raise WrongVersion(
        f"the other side speaks version {theirs} of trl_shared's protocol, and this one version "
        f"{VERSION}; install the same trl_shared on both"
    )


def describe(error: Exception) -> list[Any]:
    name = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
    if name is None:
        return ["RuntimeError", f"the server failed: {error!r}"]
    if isinstance(error, errors.NoRows):
        return [name, str(error), error.count]
    if isinstance(error, OSError) and error.errno is not None:
        return ["OSError", error.errno, error.strerror, error.filename and str(error.filename)]
    return [name, *map(str, error.args)]


def error_from(description: list[Any]) -> Exception:
    name, *arguments = description
    return _ERRORS[name](*arguments)


def check_size(size: int) -> None:
    if size > MAX_PAYLOAD:
        raise ValueError(
            f"this batch takes {size:,} bytes or more, but at most {MAX_PAYLOAD:,} cross the "
            "network at once; use smaller batches"
        )

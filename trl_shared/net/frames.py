"""What crosses the network: a header of versioned JSON, and perhaps packed bytes.

docs/format.md lists the requests. Nothing in a frame is pickled or run.
"""

import json
from typing import Any, Protocol

from trl_shared.ring import errors
from trl_shared.ring.packed import Bytes
from trl_shared.shm.records import MAX_RECORD_BYTES

VERSION = 2
MAX_PAYLOAD = 1 << 30
MAX_HEADER = MAX_RECORD_BYTES + 4096  # room for any schema
LONGEST_WAIT = 0.5  # seconds for which a server keeps a request before it says "later"

OK, LATER, ERROR, CLOSING = range(4)
ENDED = "the buffer has been shut down, and is no longer served"
FULL = "has no file descriptors to spare; raise `ulimit -n` there, or use fewer clients"

Frame = tuple[bytes, Bytes | None]

_MAGIC = b"TRLS"
_PREFIX = _MAGIC + VERSION.to_bytes(2, "little")
_encode, _decode = json.JSONEncoder(separators=(",", ":")).encode, json.JSONDecoder().raw_decode


class Link(Protocol):
    """A transport's way to one server. It pickles, and its `str` names the server."""

    reconnects: bool  # whether a call that failed may succeed later

    def call(self, frame: Frame, timeout: float, may_wait: bool) -> Frame:
        """Returns the reply, or raises `ConnectionError` or `TimeoutError`. Answers Ctrl-C."""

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


def encode(items: list[Any]) -> bytes:
    return _PREFIX + _encode(items).encode()


def decode(header: bytes) -> Any:
    if len(header) > MAX_HEADER:
        raise ValueError(f"a header has at most {MAX_HEADER:,} bytes, not {len(header):,}")
    if header.startswith(_PREFIX):
        return _decode(header[len(_PREFIX) :].decode())[0]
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
            f"this batch takes {size:,} bytes, but at most {MAX_PAYLOAD:,} cross the network at "
            "once; use smaller batches"
        )

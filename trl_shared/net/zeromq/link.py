"""The client's end. Each call has a connection to itself, so threads never wait for each other."""

import contextlib
import errno
import socket
import time
from typing import Any

from trl_shared.net.frames import FULL, Begun, Into, NoAnswer, Payload, Reply, Unreachable
from trl_shared.net.zeromq import auth, wire
from trl_shared.net.zeromq.addresses import Address
from trl_shared.net.zeromq.auth import Token
from trl_shared.net.zeromq.curve import CurveConnection
from trl_shared.net.zeromq.plain import PlainConnection
from trl_shared.ring.packed import Pieces
from trl_shared.runtime import resources
from trl_shared.runtime.hooks import renew_after_fork

_DIAL_SECONDS = 5.0  # for one of several addresses
_DESCRIPTORS = 2  # a connection's, and the token's file

_Connection = PlainConnection | CurveConnection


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

    def call(
        self, header: bytes, payload: Payload, into: Into, timeout: float, may_wait: bool
    ) -> Reply:
        pieces, end = into and into(), time.monotonic() + timeout
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(end)
        try:
            reply = connection.exchange(header, payload, pieces, end)
        except BaseException as error:  # its late reply must not pass for that of the next request
            connection.close()
            if isinstance(error, wire.HungUp):
                self.close()  # the idle connections may be to the same process
                kind = NoAnswer if error.is_sent else Unreachable
                raise kind(f"{self} has died, or hung up") from None
            if isinstance(error, wire.Late):
                raise self._lateness() from None
            raise
        self._idle.append(connection)
        return reply

    @property
    def can_begin(self) -> bool:
        return not self._encrypt

    def begin(self, header: bytes, size: int, into: Pieces, owner: object) -> Begun | None:
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if not isinstance(connection, PlainConnection):  # the server has begun to encrypt
            return None
        reply, idle = connection.begin(header, size, into, owner), self._idle

        def finish(timeout: float) -> bytes | None:
            try:
                if (found := reply(time.monotonic() + timeout)) is not None:
                    idle.append(connection)  # in a forked child, that list is no longer used
            except wire.Late:
                raise self._lateness() from None
            return found

        return finish

    def _lateness(self) -> TimeoutError:
        return TimeoutError(f"{self} did not answer in time; is it paused or cut off?")

    def _connect(self, end: float) -> _Connection:
        for _ in range(3):  # a server that hung up because it was dying is gone by then
            resources.require(_DESCRIPTORS)
            connection, encrypts = self._find(end)
            with contextlib.ExitStack() as undo:
                undo.callback(connection.close)
                if self._encrypt and not encrypts:
                    raise self._refusal("does not encrypt; serve with encrypt=True")
                self._token = self._token or auth.stored_token()
                if (status := connection.log_in(self._token, end)) == wire.ADMITTED:
                    self._encrypt = encrypts  # and so never goes back to plain text
                    undo.pop_all()
                    return connection
            if status == wire.FULL:
                raise Unreachable(f"{self} {FULL}")
            if status is None:
                raise Unreachable(f"{self} did not finish connecting; is it paused or cut off?")
            if status != wire.PERHAPS_REFUSED:
                break
        raise self._refusal(f"refused the token; pass its token=, or set {auth.VARIABLE}")

    def _find(self, end: float) -> tuple[_Connection, bool]:
        """A connection to the address that answers, and whether the server there encrypts."""
        for way in self._ways:
            seconds = max(0.01, (end - time.monotonic()) / len(self._ways))
            seconds = min(seconds, _DIAL_SECONDS) if len(self._ways) > 1 else seconds
            try:
                plain = PlainConnection(tcp := socket.create_connection(way, seconds))
                address, mechanism = Address.of(tcp.getpeername()), plain.greet()
            except OSError as error:
                cause = error.strerror or "no answer"
                continue
            if mechanism in (b"PLAIN", b"CURVE"):
                self._ways = [way, *(other for other in self._ways if other != way)]
                if mechanism == b"PLAIN":
                    return plain, False
                plain.close()
                return CurveConnection(address), True
            cause = "what listens there is no trl_shared server"
        raise Unreachable(
            f"{self} cannot be reached ({cause}); serve on an address that this machine can reach"
        )

    def _refusal(self, what: str) -> PermissionError:
        return PermissionError(errno.EACCES, f"{self} {what}")

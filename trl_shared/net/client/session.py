"""One client's requests to one served buffer: their timeouts, and what their failures mean."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from trl_shared.net import frames
from trl_shared.net.frames import Into, Link, Payload, Unsent
from trl_shared.ring.errors import ReceiptExpired, ShutDown, closed_handle
from trl_shared.ring.interface import State
from trl_shared.ring.packed import Bytes, Pieces
from trl_shared.runtime.deadline import Deadline, current_deadline

TIMEOUT = 60.0  # seconds for a reply, unless the user says otherwise
GRACE = 1.0  # seconds that a round trip gets even when its call has no time left
_RETRY = 0.1
_RESERVING = 5.0  # seconds for a server that is back to serve all of its rings again

_CHANGES = {"append", "append_one", "edit", "restart", "shutdown", "update"}
# Made twice, these would undo or take what came between. An append has a receipt.
_ONCE = {"claim", "edit", "restart", "use"}


class Answer(NamedTuple):
    is_met: bool
    result: Any
    payload: Any  # bytes, None, or the pieces that it went into
    was_repeated: bool  # the server may have had the request more than once
    state: list[int]


class _NotServed(Unsent):
    pass


class Session:
    def __init__(self, link: Link, timeout: float, server_info: dict[str, Any]) -> None:
        self.link, self.timeout, self.server_info = link, timeout, server_info
        self.who = secrets.token_hex(4)
        self.closed = False
        self._key = frames.key_of(server_info.get("id", ""))
        self._state = [0] * len(State._fields)
        self._has_ended = False  # the server has said that the ring is shut down, and gone

    @classmethod
    def open(
        cls, link: Link, name: str | None, kinds: list[str], timeout: float, deadline: Deadline
    ) -> "Session":
        """Waits for the server to serve a ring of one of the kinds."""

        def greet() -> Any:
            return cls(link, deadline.left() or 0, {}).call("hello", name, kinds)[0]

        if not (server_info := deadline.poll(greet, longest=_RETRY)):
            raise TimeoutError(
                f"{link} served no {kinds[0]}{f' named {name!r}' if name else ''} within "
                f"{deadline.timeout} s; call trl_shared.rpc.serve(rb) there"
            )
        return cls(link, timeout, server_info)

    def close(self) -> None:
        self.closed = True
        self.link.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise closed_handle()
        return Session, (self.link, self.timeout, self.server_info)

    @property
    def state(self) -> State:
        """As of the latest reply."""
        return State._make(self._state)

    def call(
        self, request: str, *arguments: Any, payload: Bytes | None = None
    ) -> tuple[Any, Bytes | None]:
        return self.ask(request, arguments, payload)[1:3]

    def ask(
        self,
        request: str,
        arguments: Any,
        payload: Payload,
        wait: float = 0,
        once: bool = False,
        into: Into = None,
    ) -> Answer:
        """Gives the server `wait` seconds to meet the request, and outlasts its restart."""
        timeout = self._time_for(wait)
        header = frames.request_header(request, self._key, wait, arguments)
        if payload is not None:
            frames.check_size(payload.size)
        end, was_sent, unserved_end = time.monotonic() + timeout, False, math.inf
        while True:
            try:
                status, state, result, data = self._attempt(header, payload, into, timeout, wait)
                return Answer(status == frames.OK, result, data, was_sent, state)
            except ReceiptExpired:
                if was_sent:
                    raise unknown_outcome(receipt_expired(self.link)) from None
                raise
            except _Refusal as refusal:
                raise refusal.args[0] from None
            except (ConnectionError, TimeoutError) as error:
                was_sent |= not isinstance(error, Unsent)
                if isinstance(error, _NotServed):
                    unserved_end = min(unserved_end, time.monotonic() + _RESERVING)
                else:  # the server that lacked the buffer has gone, and the next may have it
                    unserved_end = math.inf
                if self._has_ended and not (was_sent and (once or request in _CHANGES)):
                    raise ShutDown(frames.ENDED) from None
                is_spent = was_sent and (once or request in _ONCE)
                is_over = self._has_ended or time.monotonic() >= min(end, unserved_end)
                if is_spent or is_over or not self.link.reconnects:
                    if was_sent and request in _CHANGES:
                        raise unknown_outcome(error) from None
                    if is_spent:  # a loop that goes on after a TimeoutError would miss it
                        raise ConnectionError(f"{error}. A batch may have been lost") from None
                    raise
            except OSError as error:  # it cannot connect again, and waiting would not help
                if was_sent and request in _CHANGES:
                    raise unknown_outcome(error) from None
                raise
            time.sleep(_RETRY)
            timeout = max(end - time.monotonic(), wait + _RETRY)

    def begin(
        self, request: str, arguments: Any, result: int, into: Pieces, owner: object
    ) -> Callable[[], bool] | None:
        """Starts a request that is safe to repeat, as `Link.begin` does.

        The function that it returns says whether the request had that result.
        """
        header = frames.request_header(request, self._key, 0, arguments)
        size = len(frames.reply_header(frames.OK, result))
        if self.closed or not (reply := self.link.begin(header, size, into, owner)):
            return None

        def finish() -> bool:
            try:
                header = None if self.closed else reply(self._time_for(0))
            finally:
                if self.closed:
                    self.link.close()
            with contextlib.suppress(ConnectionError, _Refusal):  # the next attempt meets it too
                return header is not None and self._parse(header)[::2] == (frames.OK, result)
            return False

        return finish

    def _time_for(self, wait: float) -> float:
        timeout = self.timeout
        if (deadline := current_deadline.get()) and (left := deadline.left()) is not None:
            timeout = min(timeout, left - wait)
        return wait + max(timeout, GRACE)

    def _attempt(
        self, header: bytes, payload: Payload, into: Into, timeout: float, wait: float
    ) -> tuple[Any, ...]:
        if self.closed:
            raise closed_handle()
        try:
            header, data = self.link.call(header, payload, into, timeout, wait > 0)
        finally:
            if self.closed:  # close() left this call's connection open
                self.link.close()
        status, state, result = self._parse(header)
        self._state = state
        return status, state, result, data

    def _parse(self, header: bytes) -> tuple[int, list[int], Any]:
        try:
            status, state, result = frames.parse_reply(header)
        except frames.WrongVersion as error:
            raise _Refusal(error) from None
        if status == frames.CLOSING:
            self._has_ended |= self._key.hex() in result
            kind = frames.Unreachable if self.link.reconnects else Unsent
            raise kind(f"{self.link} has been closed")
        if status == frames.ERROR:
            cause = frames.error_from(result)
            self._has_ended |= isinstance(cause, ShutDown) and str(cause) == frames.ENDED
            if type(cause) is ConnectionError:
                raise _NotServed(f"{self.link}: {cause}")
            raise cause if isinstance(cause, ReceiptExpired | frames.NoAnswer) else _Refusal(cause)
        return status, state, result


class _Refusal(Exception):
    """Carries the server's error past the handling of the link's, which may be of its type."""


def receipt_expired(link: Link) -> ConnectionError:
    return ConnectionError(f"{link} no longer has this client's deduplication record")


def unknown_outcome(error: OSError) -> OSError:
    kinds = frames.NoAnswer, TimeoutError
    return next((kind for kind in kinds if isinstance(error, kind)), ConnectionError)(
        f"{error}. The outcome of this write is unknown: it is atomic, and may yet arrive"
    )

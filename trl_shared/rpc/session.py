"""One client's requests to one served buffer: their timeouts, and what their failures mean."""

import secrets
import time
from typing import Any

from trl_shared.ring.deadline import Deadline, current_deadline
from trl_shared.ring.errors import closed_handle
from trl_shared.ring.packed import Bytes
from trl_shared.ring.state import State
from trl_shared.rpc import frames
from trl_shared.rpc.frames import Link, Unsent

GRACE = 1.0  # seconds that a round trip gets even when its call has no time left
_RETRY = 0.1

_CHANGES = {"append", "edit", "restart", "shutdown", "update"}


class Session:
    def __init__(self, link: Link, timeout: float, greeting: dict[str, Any]) -> None:
        self.link, self.timeout, self.greeting = link, timeout, greeting
        self.who = secrets.token_hex(4)
        self.closed = False
        self._id = greeting.get("id")
        self._state = [0] * len(State._fields)

    @classmethod
    def open(
        cls, link: Link, name: str | None, kinds: list[str], timeout: float, deadline: Deadline
    ) -> "Session":
        """Waits for the server to serve a ring of one of the kinds."""
        while True:
            caller = cls(link, deadline.left() or 0, {})
            if greeting := caller.call("hello", name, kinds)[0]:
                return cls(link, timeout, greeting)
            if not deadline.nap():
                raise TimeoutError(
                    f"{link} served no {kinds[0]}{f' named {name!r}' if name else ''} within "
                    f"{deadline.timeout} s; call trl_shared.rpc.serve(rb) there"
                )
            time.sleep(min(_RETRY, deadline.left() or 0))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise closed_handle()
        return Session, (self.link, self.timeout, self.greeting)

    @property
    def state(self) -> State:
        """As of the latest reply."""
        return State._make(self._state)

    def call(
        self, request: str, *arguments: Any, payload: Bytes | None = None
    ) -> tuple[Any, Bytes | None]:
        return self.ask(request, arguments, payload)[1:]

    def ask(
        self, request: str, arguments: Any, payload: Bytes | None, wait: float = 0
    ) -> tuple[bool, Any, Bytes | None]:
        """Whether the request was met within `wait` seconds, its result, and its payload."""
        if self.closed:
            raise closed_handle()
        timeout = self.timeout
        if (deadline := current_deadline.get()) and (left := deadline.left()) is not None:
            timeout = min(timeout, left - wait)
        frame = frames.encode([request, self._id, wait, *arguments]), payload
        try:
            header, data = self.link.call(frame, wait + max(timeout, GRACE), wait > 0)
        except (ConnectionError, TimeoutError) as error:
            if request not in _CHANGES or isinstance(error, Unsent):
                raise
            raise type(error)(
                f"{error}. The outcome of this write is unknown: it is in the buffer whole or not "
                "at all, and may yet arrive"
            ) from None
        status, state, result = frames.decode(header)
        if status == frames.ERROR:
            refusal = frames.error_from(result)
            is_gone = type(refusal) is ConnectionError
            raise ConnectionError(f"{self.link}: {refusal}") if is_gone else refusal
        self._state = state or self._state
        return status == frames.OK, result, data

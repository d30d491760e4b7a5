"""The buffers that one endpoint serves. It turns each request's frame into its reply's."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trl_shared._native import core
from trl_shared.net import frames
from trl_shared.net.frames import Frame
from trl_shared.net.server.pending import Deferred
from trl_shared.net.server.service import Native, Service
from trl_shared.ring.errors import ShutDown
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.packed import Bytes, reused
from trl_shared.runtime.arguments import real_number
from trl_shared.runtime.resources import is_out_of_descriptors

_REMEMBERED = 1024


class Router:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._services: dict[bytes, Service] = {}  # by their keys, the latest last
        self._ended: deque[bytes] = deque(maxlen=_REMEMBERED)  # those that left shut down
        self._closed: deque[bytes] = deque(maxlen=_REMEMBERED)  # the others that left

    @contextlib.contextmanager
    def serving(self, ring: LocalRing, defaults: dict[str, Any]) -> Iterator[Service]:
        with contextlib.closing((service := Service(ring, defaults)).pending):
            with self._lock:
                if service.key in self._services:
                    raise ValueError("this buffer is served here already; close that server first")
                self._services = {**self._services, service.key: service}
            try:
                yield service
            finally:
                self._remove(service)

    def _remove(self, service: Service) -> None:
        with self._lock:
            service.has_ended = bool(service.ring.state().shut_down)
            (self._ended if service.has_ended else self._closed).append(service.key)
            self._services = {key: s for key, s in self._services.items() if s is not service}

    def natives(self) -> tuple[Native, ...]:
        """The services for which the extension can answer."""
        return (*filter(None, map(Service.as_native, self._services.values())),)

    def closing_notice(self) -> Frame:
        """Tells a client to wait for the server's return, unless its ring was shut down."""
        return frames.reply_header(frames.CLOSING, sorted(map(bytes.hex, self._ended))), None

    def answer(self, frame: Frame) -> Frame:
        """At once: a request that would have to wait is told to come later."""
        try:
            return core.answer_one(self.natives(), *frame, reused) or self._route(frame)[2]()[0]
        except Exception as error:
            return _refusal(error)

    def answer_later(self, frame: Frame, reply: Callable[[Frame], None]) -> None:
        """Calls `reply` once, perhaps from another thread and after this has returned."""
        try:
            service, seconds, attempt = self._route(frame)
            seconds = real_number("a wait", seconds, 0, frames.LONGEST_WAIT)
        except Exception as error:
            return reply(_refusal(error))
        if service is None or not seconds:
            return reply(attempt()[0])
        try:
            service.pending.run(attempt, reply, seconds, 0 if frame[1] is None else frame[1].size)
        except ValueError:  # closed under this request
            reply(self.closing_notice())

    def _route(
        self, frame: Frame
    ) -> tuple[Service | None, Any, Callable[[], tuple[Frame, Deferred | None]]]:
        header, payload = frame
        request, key, seconds, arguments = frames.parse_request(header)
        if request == "hello":
            server_info = frames.reply_header(frames.OK, self._server_info(*arguments))
            return None, seconds, lambda: ((server_info, None), None)
        if (service := self._services.get(key)) is None:
            if key in list(self._closed):  # its clients wait for it, as they do after a kill
                return None, seconds, lambda: (self.closing_notice(), None)
            raise _gone(key in list(self._ended))
        return service, seconds, lambda: _attempt(service, request, arguments, payload)

    def _server_info(self, name: str | None, kinds: list[str]) -> dict[str, Any] | None:
        """From the latest service of the first kind that has one."""
        named = [s for s in reversed(self._services.values()) if name in (None, s.ring.name)]
        return next((s.server_info() for kind in kinds for s in named if s.ring.kind == kind), None)


def _attempt(
    service: Service, request: str, arguments: Sequence[Any], payload: Bytes | None
) -> tuple[Frame, Deferred | None]:
    handle = service.ring.native  # so that a write which is done is reported, even after a close
    try:
        try:
            status, deferred, (result, data) = (
                frames.OK,
                None,
                service.run(request, arguments, payload),
            )
        except Deferred as waiting:
            status, deferred, result, data = frames.LATER, waiting, waiting.result, None
        return (frames.reply_header(status, result, handle.state()), data), deferred
    except Exception as error:
        if service.ring.closed:
            if request in ("append", "append_one", "edit", "restart") or not service.has_ended:
                return _refusal(frames.NoAnswer("the server was closed under this request")), None
            return _refusal(_gone(True)), None
        if is_out_of_descriptors(error):  # so that the client retries
            return _refusal(frames.NoAnswer(f"the server {frames.FULL}")), None
        return _refusal(error), None


def _gone(has_ended: bool) -> Exception:
    if has_ended:
        return ShutDown(frames.ENDED)
    return ConnectionError("the buffer's server has been closed; serve it, and connect again")


def _refusal(error: Exception) -> Frame:
    return frames.reply_header(frames.ERROR, frames.describe(error)), None

"""Carries workers' log records to the serving process, whose `logging` the user has set up."""

import contextlib
import json
import logging
import socket

_MAX_BYTES = 1 << 16
_PATIENCE = 1.0  # seconds for which a worker waits for room, before it drops a record


class LogRelay:
    """All workers share its `inlet`. A record is one datagram, so a kill tears none."""

    def __init__(self) -> None:
        self._outlet, self.inlet = socket.socketpair(type=socket.SOCK_DGRAM)
        self._outlet.setblocking(False)

    def pass_on(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                name, level, message = json.loads(self._outlet.recv(_MAX_BYTES))
                logging.getLogger(name).log(level, "%s", message)

    def close(self) -> None:
        with self._outlet, self.inlet:
            self.pass_on()


class _Sender(logging.Handler):
    def __init__(self, inlet: int) -> None:
        super().__init__()
        self._inlet = socket.socket(fileno=inlet)
        self._inlet.settimeout(_PATIENCE)

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the serving process is paused, or has died
            self._inlet.send(
                json.dumps([record.name, record.levelno, self.format(record)]).encode()
            )


def send_to(inlet: int) -> None:
    """For a worker."""
    logger = logging.getLogger("trl_shared")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Sender(inlet))

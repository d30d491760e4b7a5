"""A server's log. Its records wait in a socket, so no handler can stall or break the serving."""

import contextlib
import json
import logging
import socket
import threading
import traceback

_MAX_BYTES = 1 << 16
_LAST_RECORDS = 1.0  # seconds for the handlers to take them

_logger = logging.getLogger("trl_shared.server")


class Log:
    """Workers share its socket. A record is one datagram, so a kill tears none."""

    def __init__(self, inlet: socket.socket) -> None:
        self.inlet = inlet

    def write(self, level: int, message: str) -> None:
        """Drops the record if hundreds are waiting."""
        with contextlib.suppress(OSError):
            self.inlet.send(json.dumps([level, message]).encode(), socket.MSG_DONTWAIT)


class RelayedLog(Log):
    """The serving process's, whose thread hands the records to the user's `logging`."""

    def __init__(self) -> None:
        outlet, inlet = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(inlet)
        self._thread = threading.Thread(target=_relay, args=[outlet], daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self.inlet:
            self.inlet.shutdown(socket.SHUT_WR)  # a forked child may have it open too
        self._thread.join(_LAST_RECORDS)


def _relay(outlet: socket.socket) -> None:
    with outlet:
        while record := outlet.recv(_MAX_BYTES):
            level, message = json.loads(record)
            try:
                _logger.log(level, "%s", message)
            except Exception:  # as `logging` treats its own handlers' errors
                traceback.print_exc()

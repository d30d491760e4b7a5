"""Processes that answer on one address. They share nothing but the rings, where the receipts are
too, so a request may go to any of them, and one that dies is just started again (G1, G3)."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from trl_shared.net.server.log import Log
from trl_shared.net.server.worker import Order
from trl_shared.net.zeromq.addresses import Address
from trl_shared.net.zeromq.auth import Token
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, POLL_INTERVAL

MAX_WORKERS = 1024
_PAUSE = 1.0  # seconds from a worker's start to that of its successor, at the least
_LAST_REPLIES = 5.0  # seconds for a worker to end by itself
# It finds this very package, and none of the user's code is imported.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from trl_shared.net.server.worker import work; work(*map(int, sys.argv[1:4]))"
)


class _Worker:
    def __init__(self, tcp: socket.socket, token: Token, encrypt: bool, log: Log) -> None:
        self.start_time = time.monotonic()
        ours, theirs = Pipe()
        self.pipe: Connection = ours
        with theirs:
            descriptors = tcp.fileno(), theirs.fileno(), log.inlet.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, [*descriptors, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the serving process to handle
            )
        self.tell((token, encrypt))

    def tell(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, and its successor will be told
            self.pipe.send(message)

    def hear(self) -> Exception | None:
        """The error with which it answers an order."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(DEFAULT_TIMEOUT):
                error: Exception | None = self.pipe.recv()
                return error
        self.process.kill()
        return ChildProcessError(
            f"the server's worker {self.process.pid} died or hung; see the standard error"
        )

    def join(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_LAST_REPLIES)
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class Workers:
    """Each has one of the `sockets`. While it is dead, new connections wait there."""

    def __init__(self, sockets: list[socket.socket], token: Token, encrypt: bool, log: Log) -> None:
        self.address = Address.of(sockets[0].getsockname())
        self._sockets, self._access = sockets, (token, encrypt, log)
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._orders: dict[str, Order] = {}
        self._workers: list[_Worker] = []
        self._log = log
        self._watcher = threading.Thread(target=self._watch, name="trl_shared workers", daemon=True)
        try:
            self._workers.extend(_Worker(tcp, *self._access) for tcp in sockets)
            self._watcher.start()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def serving(self, ring: LocalRing, defaults: dict[str, Any]) -> Iterator[None]:
        with self._lock:
            if ring.id in self._orders:
                raise ValueError("this buffer is served here already; close that server first")
            self._orders[ring.id] = Order(ring.segment.path, ring.readonly, ring.kind, defaults)
            errors = self._update(self._workers)
        try:
            # One that has died is replaced, so its clients only wait. If all have, they never stop.
            deaths = sum(isinstance(error, ChildProcessError) for error in errors)
            if len(errors) > deaths or deaths == len(self._workers):
                raise errors[0]
            yield
        finally:
            with self._lock:
                del self._orders[ring.id]
                self._update(self._workers)

    def _update(self, workers: list[_Worker]) -> list[Exception]:
        for worker in workers:
            worker.tell(list(self._orders.values()))
        return [error for worker in workers if (error := worker.hear())]

    def _watch(self) -> None:
        while not self._is_closed.wait(POLL_INTERVAL):
            for number, worker in enumerate(self._workers):
                is_due = time.monotonic() > worker.start_time + _PAUSE
                if is_due and worker.process.poll() is not None:
                    with self._lock:
                        self._replace(number)

    def _replace(self, number: int) -> None:
        dead = self._workers[number]
        dead.start_time = time.monotonic()
        self._log.write(
            logging.WARNING,
            f"Worker {dead.process.pid} of the server at {self.address} ended with status "
            f"{dead.process.returncode}; starting another",
        )
        try:
            self._workers[number] = _Worker(self._sockets[number], *self._access)
            dead.join()
            errors = self._update([self._workers[number]])
        except OSError as error:
            errors = [error]
        for cause in errors:
            self._log.write(logging.ERROR, f"A new worker of {self.address} failed: {cause}")

    def close(self) -> None:
        self._is_closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for worker in self._workers:
            worker.tell(None)
        for worker in self._workers:
            worker.join()
        for tcp in self._sockets:
            tcp.close()

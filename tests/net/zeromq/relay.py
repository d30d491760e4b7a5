"""A TCP relay that records what crosses it, and can hang up in place of a reply."""

import contextlib
import select
import socket
import threading

from trl_shared.net import frames


def _mark_of(request):
    """What only the headers of such requests hold."""
    kind, arguments = frames._BINARY.get(request, (0, None))
    if arguments is None:
        return f'["{request}"'.encode()
    return (32 + arguments.size).to_bytes(4, "little") + frames._PREFIX + bytes([kind, 0])


class Relay(contextlib.closing):
    def __init__(self, address):
        super().__init__(self)
        self._port = int(address.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()[1]
        self.seen = bytearray()
        self._fault = None
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply_to(self, request, meanwhile=bool):
        self._fault = _mark_of(request), meanwhile

    def requests(self, name):
        return self.seen.count(_mark_of(name))

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        fault = None
        with contextlib.suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._port))
            while data := (end := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                self.seen += data
                if end is server and fault:
                    return fault[1]()
                if self._fault and self._fault[0] in data:
                    fault, self._fault = self._fault, None
                (client if end is server else server).sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

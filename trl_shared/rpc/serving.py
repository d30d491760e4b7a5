"""`serve`, and the server that it returns."""

import threading
from typing import Any

from trl_shared.hogwild.parameters import SharedParameters
from trl_shared.replay.handle import Handle
from trl_shared.replay.support import unsupported
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.ring import Ring
from trl_shared.rpc import group
from trl_shared.rpc.directory import Directory
from trl_shared.rpc.service import Service
from trl_shared.shm.segment import Segment

_NAPS = 5


class Server:
    """Serves one buffer until it is closed, and keeps that buffer alive meanwhile."""

    def __init__(self, directory: Directory, service: Service) -> None:
        self._directory, self._service = directory, service
        self._closed, self._closing = threading.Event(), threading.Lock()
        try:
            directory.add(service)
        except ValueError:
            self.close()
            raise

    def wait(self, timeout: float | None = None) -> bool:
        """Until some process shuts the buffer down, or this server is closed. False on timeout.

        The rows that are left, such as a queue's last, can be read for as long as it stays open.
        """
        deadline = Deadline(timeout)
        while True:
            with self._closing:
                if self._closed.is_set() or self._service.ring.state().shut_down:
                    return True
            if not (nap := deadline.nap(_NAPS)):
                return False
            self._closed.wait(nap)

    def close(self) -> None:
        """Clients on the network then get `ConnectionError`. Those that map the memory go on."""
        with self._closing:
            if not self._closed.is_set():
                self._closed.set()
                self._directory.remove(self._service)
                self._service.parking.close()
                self._service.ring.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(rb: Any, address: str | None = None) -> Server:
    """Lets the other workers of this process's torch RPC group `connect` to a buffer.

    It returns at once. The server has `close()`, `wait(timeout=None)` and `with`. Clients bring
    their own sampler and transforms; the buffer's are not run for them.

    Args:
        rb: a buffer on a `SharedStorage`. Processes on this machine go on using it directly.
        address: not supported yet.

    Example:
        >>> import trl_shared
        >>> from torch.distributed import rpc
        >>> rpc.init_rpc("buffer0", rank=0, world_size=1)
        >>> with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(1000)) as server:
        ...     trl_shared.rpc.connect(worker="buffer0").shutdown()
        ...     server.wait()
        True
        >>> rpc.shutdown()
    """
    if address is not None:
        raise unsupported("serving on an address", "call init_rpc, then serve(rb)")
    ring = _ring_of(rb)
    ring.state()  # refuses a closed handle
    group.check_member()
    own = Ring(Segment(ring.segment.path), ring.readonly, ring.kind)
    return Server(group.directory, Service(own, _defaults_of(rb)))


def _ring_of(served: Any) -> Ring:
    if isinstance(served, Handle | SharedParameters):
        ring = served._rows.ring if isinstance(served, Handle) else served._ring
        if isinstance(ring, Ring):
            return ring
    raise TypeError(
        f"only a buffer on a SharedStorage of this machine can be served, not this "
        f"{type(served).__name__}; pass a SharedReplayBuffer or a SharedParameters"
    )


def _defaults_of(served: Handle | SharedParameters) -> dict[str, Any]:
    if isinstance(served, SharedParameters):
        return {}
    defaults = {"dim_extend": served.dim_extend, "is_plain": not served._is_tensordict}
    if isinstance(served, SharedTensorDictBuffer):
        key, reduction, _ = served._source()
        defaults |= {"fields": served._fields, "priority_key": key, "reduction": reduction}
    return defaults

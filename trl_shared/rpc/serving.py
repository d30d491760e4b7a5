"""`serve`."""

from typing import Any

from trl_shared.hogwild.parameters import SharedParameters
from trl_shared.net.server.server import Server, in_router, on_address
from trl_shared.replay.engine import parts
from trl_shared.replay.handle import Handle
from trl_shared.ring.local.ring import LocalRing
from trl_shared.rpc import group


def serve(
    rb: Any,
    address: str | int | None = None,
    token: str | None = None,
    encrypt: bool = False,
    workers: int = 1,
) -> Server:
    """Lets processes on other machines `connect` to a buffer.

    It returns at once. The server has `address`, `close()`, `wait(timeout=None)` and `with`.
    Clients bring their own sampler and transforms; the buffer's are not run for them.

    Args:
        rb: a buffer on a `SharedStorage`, or a `SharedParameters`. Processes on this machine go on
            using it directly.
        address: "host:port" to listen on, or just a port for loopback; 0 picks a free one. With
            none, it serves the other workers of this process's torch RPC group.
        token: what clients of the address must have. By default `TRL_SHARED_TOKEN`, or else a
            secret in `~/.config/trl_shared/token`, which is made if it is not there.
        encrypt: hide the token and the rows from whoever can watch the network.
        workers: above 1, so many processes answer on the address in place of this one. One that
            dies is started again.

    Example:
        >>> import trl_shared
        >>> rb = trl_shared.SharedReplayBuffer(1000)
        >>> with trl_shared.rpc.serve(rb, "127.0.0.1:0") as server:
        ...     trl_shared.rpc.connect(server.address).shutdown()
        ...     server.wait()
        True
    """
    ring = _ring_of(rb)
    ring.state()  # refuses a closed handle
    ring.restore_folder()
    defaults = parts.defaults(rb) if isinstance(rb, Handle) else {}
    if address is not None:
        return on_address(ring, defaults, address, token, encrypt, workers)
    if workers != 1:
        raise ValueError("a torch RPC group calls only this process; for workers=, give an address")
    group.check_no_secrets(token, encrypt)
    group.check_member()
    return in_router(ring, defaults, group.router)


def _ring_of(served: Any) -> LocalRing:
    if isinstance(served, Handle | SharedParameters):
        ring = served._trl_shared_rows.store if isinstance(served, Handle) else served._ring
        if isinstance(ring, LocalRing):
            return ring
    raise TypeError(
        f"only a buffer on a SharedStorage of this machine can be served, not this "
        f"{type(served).__name__}; pass a SharedReplayBuffer or a SharedParameters. For one of "
        "trl_shared.numpy, pass trl_shared.attach(name), or run trl-shared serve"
    )

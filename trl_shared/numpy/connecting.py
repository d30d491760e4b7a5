"""`connect`, without torch."""

from collections.abc import Sequence
from typing import Any

from trl_shared.numpy.buffer import Handle, ReplayBuffer
from trl_shared.numpy.parameters import Parameters
from trl_shared.ring.interface import PARAMETERS


def connect(
    address: str | int | Sequence[str | int],
    *,
    name: str | None = None,
    kind: str | None = None,
    token: str | None = None,
    encrypt: bool = False,
    transport: str = "auto",
    timeout: float | None = None,
    pipeline: bool = False,
    readonly: bool = False,
    **kwargs: Any,
) -> Any:
    """As `trl_shared.rpc.connect`, on an address. It gives a `ReplayBuffer`, or `Parameters`.

    Example:
        >>> import trl_shared
        >>> with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(1000), 0) as server:
        ...     rb = trl_shared.numpy.connect(server.address, transport="network")
        ...     _ = rb.add({"reward": 1.0})
        ...     rb.sample(2)["reward"]
        array([1., 1.], dtype=float32)
    """
    # An actor that only attaches need not load ZeroMQ.
    from trl_shared.net.connecting import connected, kinds_for, links_to

    links, handle = links_to(address, token, encrypt), Handle(**kwargs)
    kinds = kinds_for(kind, bool(kwargs or pipeline) or len(links) > 1)
    with connected(links, name, kinds, transport, timeout, pipeline, readonly) as store:
        if store.kind == PARAMETERS:
            return Parameters._on(store.rings[0])
        return ReplayBuffer._on(store, handle)

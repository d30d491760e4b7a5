"""`connect`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchrl.data import ReplayBuffer

from trl_shared.hogwild.parameters import SharedParameters
from trl_shared.net.connecting import connected, kinds_for, links_to
from trl_shared.net.frames import Link
from trl_shared.replay.options import HandleOptions
from trl_shared.replay.shared_buffer import buffer_on
from trl_shared.replay.storage import SharedStorage
from trl_shared.ring.interface import PARAMETERS, Store
from trl_shared.rpc.group import GroupLink, check_no_secrets, name_of

if TYPE_CHECKING:
    from torch._C._distributed_rpc import WorkerInfo


def connect(
    address: str | int | Sequence[str | int] | None = None,
    *,
    worker: "str | WorkerInfo | Sequence[str | WorkerInfo] | None" = None,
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
    """Returns a buffer that another process serves.

    It has the methods of a local one. Its `transport` says "shm" or "network".

    Args:
        address: the server's "host:port". With several, their buffers are the shards of one.
        worker: in place of an address, the name of a worker in this process's torch RPC group.
        name: which buffer, if the server has several; otherwise the one that it served last.
        kind: "buffer", or "parameters" for a `SharedParameters`. If not given, a buffer, unless
            only parameters are served just then.
        token: for an address; the default is found as by `serve`.
        encrypt: refuse a server that does not encrypt. One that does is followed in any case.
        transport: "auto" maps the memory if the buffer is on this machine; "network" never does.
        timeout: seconds to wait for the server, and later for any one reply, through a restart
            if need be; 60 if not given.
        pipeline: over the network, `extend` and `add` return before their rows arrive, with -1
            for each index. `flush()` and `close()` wait for them.
        readonly: make every write through this handle raise `PermissionError`.
        kwargs: the keywords that belong to one process: `batch_size`, `sampler`, `transform`...

    **Over the network:**

    - The server draws from a seed that the client sends, so a seeded `generator` repeats its draws,
      though they are not TorchRL's. A copy of the handle gets a random stream.
    - A prefetched batch counts in `stats()` when it is drawn, and may be from before an `empty()`.
    - `dumps`, `loads` and `copy.deepcopy` use the client's disk and memory.

    **With `pipeline`,** one request is in flight, and the batches written meanwhile go together in
    the next. Once 4 MiB or 1,024 batches are waiting, a write waits too. Edits, priority updates,
    `empty()` and `shutdown()` flush first; reads do not. A failure is raised in each thread that
    lost rows. A pickled copy is pipelined too, but not a forked child's, as such a child often ends
    without closing its handle.

    Example:
        >>> import trl_shared
        >>> with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(1000), 0) as server:
        ...     rb = trl_shared.rpc.connect(server.address, transport="network", batch_size=2)
        ...     _ = rb.add({"reward": 1.0})
        ...     rb.sample()["reward"]
        tensor([1., 1.])
    """
    links = _links(address, worker, token, encrypt)
    kinds = kinds_for(kind, bool(kwargs or pipeline) or len(links) > 1)
    with connected(links, name, kinds, transport, timeout, pipeline, readonly) as store:
        return _buffer_on(store, kwargs)


def _links(address: Any, worker: Any, token: str | None, encrypt: bool) -> Sequence[Link]:
    if (address is None) == (worker is None):
        raise TypeError("connect() needs a server's address or worker=, and not both")
    if address is None:
        check_no_secrets(token, encrypt)
        return [GroupLink(name) for name in _names(worker)]
    return links_to(address, token, encrypt)


def _names(worker: Any) -> list[str]:
    workers = worker if isinstance(worker, list | tuple) else [worker]
    names = [name_of(each) for each in workers]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"worker must be a name that was given to init_rpc, or a list of such, not {worker!r}"
        )
    return names


def _buffer_on(store: Store, kwargs: dict[str, Any]) -> Any:
    if store.kind == PARAMETERS:
        return SharedParameters._on(store.rings[0])
    if not store.defaults["is_plain"]:
        return buffer_on(store, **kwargs)
    options = {"dim_extend": store.defaults["dim_extend"], **kwargs}
    return ReplayBuffer(
        storage=SharedStorage._on(store, HandleOptions.taken_from(options)), **options
    )

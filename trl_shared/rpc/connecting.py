"""`connect`."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchrl.data import ReplayBuffer

from trl_shared.hogwild.parameters import SharedParameters
from trl_shared.net.client import same_host
from trl_shared.net.client.ring import RemoteRing
from trl_shared.net.client.session import TIMEOUT, Session
from trl_shared.net.frames import Link
from trl_shared.net.zeromq import addresses, auth
from trl_shared.net.zeromq.link import AddressLink
from trl_shared.replay.options import HandleOptions
from trl_shared.replay.shared_buffer import buffer_on
from trl_shared.replay.storage import SharedStorage
from trl_shared.ring.interface import BUFFER, PARAMETERS, Ring, Store
from trl_shared.ring.sharded.shard_set import join
from trl_shared.rpc.group import GroupLink, check_no_secrets, name_of
from trl_shared.runtime.arguments import real_number
from trl_shared.runtime.deadline import Deadline

if TYPE_CHECKING:
    from torch._C._distributed_rpc import WorkerInfo

_LONGEST = 1e6  # seconds; the agent counts milliseconds in 32 bits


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

    Example:
        >>> import trl_shared
        >>> with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(1000), 0) as server:
        ...     rb = trl_shared.rpc.connect(server.address, transport="network", batch_size=2)
        ...     _ = rb.add({"reward": 1.0})
        ...     rb.sample()["reward"]
        tensor([1., 1.])
    """
    links = _links(address, worker, token, encrypt)
    if transport not in ("auto", "network"):
        raise ValueError(f'transport must be "auto" or "network", not {transport!r}')
    seconds = TIMEOUT if timeout is None else real_number("timeout", timeout, 0, float("inf"))
    kinds = _kinds(kind, bool(kwargs or pipeline) or len(links) > 1)
    deadline, shards = Deadline(seconds := min(seconds, _LONGEST)), []
    with contextlib.ExitStack() as on_error:
        for link in links:
            remote = RemoteRing(
                Session.open(link, name, kinds, seconds, deadline), readonly, pipeline
            )
            shards.append(same_host.nearest(remote) if transport == "auto" else remote)
            on_error.callback(shards[-1].close)
            _check_distinct(remote, shards)
        buffer = _buffer_on(join(shards), kwargs)
        on_error.pop_all()
    return buffer


def _kinds(kind: str | None, needs_buffer: bool) -> list[str]:
    if kind not in (None, "buffer", "parameters"):
        raise ValueError(f'kind must be "buffer", "parameters" or None, not {kind!r}')
    if kind != "parameters":
        return [BUFFER] if kind or needs_buffer else [BUFFER, PARAMETERS]
    if needs_buffer:
        raise TypeError("parameters take no shards, pipeline= or buffer's keywords; leave them out")
    return [PARAMETERS]


def _links(address: Any, worker: Any, token: str | None, encrypt: bool) -> Sequence[Link]:
    if (address is None) == (worker is None):
        raise TypeError("connect() needs a server's address or worker=, and not both")
    if address is None:
        check_no_secrets(token, encrypt)
        return [GroupLink(name) for name in _names(worker)]
    places = address if isinstance(address, list | tuple) and address else [address]
    secret = auth.given_token(token)
    return [AddressLink([addresses.parse(place)], secret, bool(encrypt)) for place in places]


def _names(worker: Any) -> list[str]:
    workers = worker if isinstance(worker, list | tuple) else [worker]
    names = [name_of(each) for each in workers]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"worker must be a name that was given to init_rpc, or a list of such, not {worker!r}"
        )
    return names


def _check_distinct(last: RemoteRing, shards: list[Ring]) -> None:
    if any(shard.id == last.id for shard in shards[:-1]):
        raise ValueError(
            f"{last.session.link} serves a buffer that is a shard already; list it once"
        )


def _buffer_on(store: Store, kwargs: dict[str, Any]) -> Any:
    if store.kind == PARAMETERS:
        return SharedParameters._on(store.rings[0])
    if not store.defaults["is_plain"]:
        return buffer_on(store, **kwargs)
    options = {"dim_extend": store.defaults["dim_extend"], **kwargs}
    return ReplayBuffer(
        storage=SharedStorage._on(store, HandleOptions.taken_from(options)), **options
    )

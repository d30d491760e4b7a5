"""From the keywords of `connect` to a store."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from trl_shared.net.client import same_host
from trl_shared.net.client.ring import RemoteRing
from trl_shared.net.client.session import TIMEOUT, Session
from trl_shared.net.frames import Link
from trl_shared.net.zeromq import addresses, auth
from trl_shared.net.zeromq.link import AddressLink
from trl_shared.ring.interface import BUFFER, PARAMETERS, Ring, Store
from trl_shared.ring.sharded.shard_set import join
from trl_shared.runtime.arguments import real_number
from trl_shared.runtime.deadline import Deadline

_LONGEST = 1e6  # seconds; torch's agent counts milliseconds in 32 bits


def links_to(address: Any, token: str | None, encrypt: bool) -> list[AddressLink]:
    places = address if isinstance(address, list | tuple) and address else [address]
    secret = auth.given_token(token)
    return [AddressLink([addresses.parse(place)], secret, bool(encrypt)) for place in places]


def kinds_for(kind: str | None, needs_buffer: bool) -> list[str]:
    if kind not in (None, "buffer", "parameters"):
        raise ValueError(f'kind must be "buffer", "parameters" or None, not {kind!r}')
    if kind != "parameters":
        return [BUFFER] if kind or needs_buffer else [BUFFER, PARAMETERS]
    if needs_buffer:
        raise TypeError("parameters take no shards, pipeline= or buffer's keywords; leave them out")
    return [PARAMETERS]


@contextlib.contextmanager
def connected(
    links: Sequence[Link],
    name: str | None,
    kinds: list[str],
    transport: str,
    timeout: float | None,
    pipeline: bool,
    readonly: bool,
) -> Iterator[Store]:
    """The store is closed only if the block fails."""
    if transport not in ("auto", "network"):
        raise ValueError(f'transport must be "auto" or "network", not {transport!r}')
    seconds = TIMEOUT if timeout is None else real_number("timeout", timeout, 0, float("inf"))
    deadline, shards = Deadline(seconds := min(seconds, _LONGEST)), []
    with contextlib.ExitStack() as on_error:
        for link in links:
            remote = RemoteRing(
                Session.open(link, name, kinds, seconds, deadline), readonly, pipeline
            )
            shards.append(same_host.nearest(remote) if transport == "auto" else remote)
            on_error.callback(shards[-1].close)
            _check_distinct(remote, shards)
        yield join(shards)
        on_error.pop_all()


def _check_distinct(last: RemoteRing, shards: list[Ring]) -> None:
    if any(shard.id == last.id for shard in shards[:-1]):
        raise ValueError(
            f"{last.session.link} serves a buffer that is a shard already; list it once"
        )

"""Maps a served buffer if its memory is here, and otherwise goes by the network."""

import contextlib
import os
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.net.client.ring import RemoteRing
from trl_shared.net.client.session import TIMEOUT, Session
from trl_shared.net.frames import Link
from trl_shared.ring.interface import Ring, Store
from trl_shared.ring.local.ring import LocalRing
from trl_shared.shm.segment import Segment, places_for


class SameHostRing(LocalRing):
    """A copy of it on another machine goes by the network."""

    def __init__(self, segment: Segment, remote: RemoteRing) -> None:
        super().__init__(segment, remote.readonly, remote.kind)
        self.defaults, self._remote = remote.defaults, remote

    def __reduce__(self) -> tuple[Any, ...]:
        self.state()  # refuses a closed handle
        self.segment.pin()
        return _reopened, (self._remote,)


def nearest(remote: RemoteRing) -> Ring:
    """A host name, a path or a copy of the files proves nothing. Seeing the server's write does."""
    if ring := _mapped(remote):
        before = ring.count(core.STREAMS)
        start, end = remote.session.call("prove")[0]
        if before <= start and end <= ring.count(core.STREAMS):
            remote.session.link.close()  # only a copy elsewhere needs it again
            return ring
        ring.close()
    return remote


def reduce(link: Link, server_info: dict[str, Any], ring: LocalRing) -> tuple[Any, ...]:
    """For a pickle of the served ring itself."""
    ring.segment.pin()
    return _reopened, (RemoteRing(Session(link, TIMEOUT, server_info), ring.readonly, False),)


def _reopened(remote: RemoteRing) -> Store:
    # With no request, as this process may be in no group. The files are those that were proved.
    return _mapped(remote) or remote


def _mapped(remote: RemoteRing) -> SameHostRing | None:
    server_info = remote.session.server_info
    for path in places_for(Path(server_info["parent"]), server_info["folder"]):
        with contextlib.suppress(OSError):
            found = os.stat(path)
            if [found.st_dev, found.st_ino] == server_info["inode"]:
                return SameHostRing(Segment(path), remote)
    return None

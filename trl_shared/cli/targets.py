"""What a target on the command line stands for: a folder here, a checkpoint, or a server."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trl_shared.cli import inspection
from trl_shared.net.zeromq import addresses
from trl_shared.ring.interface import BUFFER, PARAMETERS
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.folder import PERSISTENT, RECORD
from trl_shared.shm.segment import persistent_in

if TYPE_CHECKING:
    from trl_shared.net.client.ring import RemoteRing

_CONNECT_SECONDS, _REPLY_SECONDS = 2.0, 5.0


class Saved(NamedTuple):
    """A path that holds no live buffer, and so may be a checkpoint."""

    path: Path


class Served(NamedTuple):
    address: addresses.Address
    name: str | None

    def __str__(self) -> str:
        return str(self.address) if self.name is None else f"{self.name}@{self.address}"

    def connect(self) -> "RemoteRing":
        """By the network even on the server's machine, as mapping the buffer would hold it."""
        # Looking at a local buffer need not load ZeroMQ.
        from trl_shared.net.client.ring import RemoteRing
        from trl_shared.net.client.session import Session
        from trl_shared.net.connecting import links_to

        (link,), kinds = links_to(str(self.address), None, False), [BUFFER, PARAMETERS]
        session = Session.open(link, self.name, kinds, _REPLY_SECONDS, Deadline(_CONNECT_SECONDS))
        return RemoteRing(session, readonly=True, pipelined=False)


def resolve(target: str) -> Path | Saved | Served:
    """A name or an id comes first, then a path that exists, and then an address."""
    try:
        folder = inspection.find(target)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.exists(target):
            is_kept = Path(target, PERSISTENT).exists()
            return persistent_in(target) if is_kept else Saved(Path(target))
        name, _, address = target.rpartition("@")
        try:
            return Served(addresses.parse(address), name or None)
        except ValueError:
            raise FileNotFoundError(
                f"nothing is named {target!r}, and it is no folder and no address; see trl-shared "
                "ls, or write host:port"
            ) from None
    if not (folder / RECORD).exists():
        raise FileNotFoundError(f"{target!r} has lost its files; remove it with trl-shared rm")
    return folder

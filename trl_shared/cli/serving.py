"""`trl-shared serve`."""

import contextlib
import time

from trl_shared.ring.base import BUFFER, PARAMETERS
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import Settings
from trl_shared.rpc.server import on_address
from trl_shared.shm.segment import Segment


def serve(names: list[str], address: str, max_size: int | None, encrypt: bool) -> None:
    rings = [_open(name, max_size) for name in names]
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as servers:
        for ring in rings:
            defaults = {"dim_extend": None, "is_plain": False} | ring.defaults
            server = servers.enter_context(on_address(ring, defaults, address, None, encrypt))
            address = str(server.address)  # with the port that was chosen for 0
            print(f"Serving {ring.name!r} on {address}", flush=True)
        while True:  # after a shutdown too, as the rows stay readable
            time.sleep(0.2)  # a signal that goes to another thread does not end a longer sleep


def _open(name: str, max_size: int | None) -> Ring:
    try:
        segment = Segment.find(name)
    except FileNotFoundError as error:
        if max_size is None:
            error.strerror = f"no buffer is named {name!r}; pass --max-size to create it"
            raise
        return Ring.open(Settings.checked(max_size, 1), name)
    if segment.kind == PARAMETERS:
        return Ring(segment, kind=PARAMETERS)
    ring = Ring(segment, kind=BUFFER)
    if max_size not in (None, ring.settings.max_size):
        raise ValueError(f"{name!r} has {ring.settings}; leave --max-size out, or pass the same")
    return ring

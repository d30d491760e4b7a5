"""`trl-shared serve`."""

import contextlib
import time

from trl_shared.cli import survey
from trl_shared.ring.base import BUFFER, PARAMETERS
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import Settings
from trl_shared.rpc.server import on_address
from trl_shared.shm.segment import Segment


def serve(targets: list[str], address: str, max_size: int | None, encrypt: bool) -> None:
    rings = [_open(target, max_size) for target in targets]
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as servers:
        for target, ring in zip(targets, rings, strict=True):
            defaults = {"dim_extend": None, "is_plain": False} | ring.defaults
            server = servers.enter_context(on_address(ring, defaults, address, None, encrypt))
            address = str(server.address)  # with the port that was chosen for 0
            print(f"Serving {target!r} on {address}", flush=True)
        while True:  # after a shutdown too, as the rows stay readable
            time.sleep(0.2)  # a signal that goes to another thread does not end a longer sleep


def _open(target: str, max_size: int | None) -> Ring:
    try:
        segment = Segment(survey.find(target))
    except FileNotFoundError:
        if max_size is None:
            raise FileNotFoundError(
                f"there is no buffer {target!r}; pass --max-size to create it"
            ) from None
        settings = Settings.checked(max_size, 1)
        return Ring.open(settings, path=target) if "/" in target else Ring.open(settings, target)
    if segment.kind == PARAMETERS:
        return Ring(segment, kind=PARAMETERS)
    ring = Ring(segment, kind=BUFFER)
    if max_size not in (None, ring.settings.max_size):
        raise ValueError(f"{target!r} has {ring.settings}; leave --max-size out, or pass the same")
    return ring

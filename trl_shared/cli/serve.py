"""`trl-shared serve`."""

import contextlib
import time

from trl_shared.cli import inspection
from trl_shared.net.server.server import on_address
from trl_shared.ring.interface import BUFFER, PARAMETERS
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Settings
from trl_shared.shm.segment import Segment, remove_persistent, unlink


def serve(
    targets: list[str], address: str, max_size: int | None, encrypt: bool, workers: int
) -> None:
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as servers:
        with contextlib.ExitStack() as on_error:  # G5: a refusal leaves no new buffer
            for target in targets:
                ring = _open(target, max_size)
                if ring.is_creator and ring.name is None:
                    on_error.callback(remove_persistent, ring.segment.path)
                elif ring.is_creator:
                    on_error.callback(unlink, target)
                defaults = {"dim_extend": None, "is_plain": False} | ring.defaults
                server = on_address(ring, defaults, address, None, encrypt, workers)
                servers.enter_context(server)
                address = str(server.address)  # with the port that was chosen for 0
            on_error.pop_all()
        for target in targets:
            print(f"Serving {target!r} on {address}", flush=True)
        while True:  # after a shutdown too, as the rows stay readable
            time.sleep(0.2)  # a signal that goes to another thread does not end a longer sleep


def _open(target: str, max_size: int | None) -> LocalRing:
    try:
        segment = Segment(inspection.find(target))
    except FileNotFoundError:
        if max_size is None:
            raise FileNotFoundError(
                f"there is no buffer {target!r}; pass --max-size to create it"
            ) from None
        settings = Settings.checked(max_size, 1)
        return (
            LocalRing.open(settings, path=target)
            if "/" in target
            else LocalRing.open(settings, target)
        )
    if segment.kind == PARAMETERS:
        return LocalRing(segment, kind=PARAMETERS)
    ring = LocalRing(segment, kind=BUFFER)
    if max_size not in (None, ring.settings.max_size):
        raise ValueError(f"{target!r} has {ring.settings}; leave --max-size out, or pass the same")
    return ring

"""`trl-shared serve`."""

import contextlib
import logging
import select
import time
from typing import TYPE_CHECKING

from trl_shared.cli import inspection
from trl_shared.net.server.server import on_address
from trl_shared.ring.interface import BUFFER, PARAMETERS
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Settings
from trl_shared.shm.segment import Segment, remove_persistent, unlink

if TYPE_CHECKING:
    from trl_shared.cli.metrics import Metrics

_log = logging.getLogger(__name__)


def serve(
    targets: list[str],
    address: str,
    max_size: int | None,
    encrypt: bool,
    workers: int,
    metrics: str | None,
) -> None:
    (handler := logging.StreamHandler()).addFilter(_has_room)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("trl_shared").setLevel(logging.INFO)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as servers:
        exporter = None if metrics is None else servers.enter_context(_exporter(metrics))
        rings = {}
        with contextlib.ExitStack() as on_error:  # G5: a refusal leaves no new buffer
            for target in targets:
                ring = rings[target] = _open(target, max_size)
                if ring.is_creator and ring.name is None:
                    on_error.callback(remove_persistent, ring.segment.path)
                elif ring.is_creator:
                    on_error.callback(unlink, target)
                defaults = {"dim_extend": None, "is_plain": False} | ring.defaults
                server = on_address(ring, defaults, address, None, encrypt, workers)
                servers.enter_context(server)
                address = str(server.address)  # with the port that was chosen for 0
                if exporter:
                    exporter.add(target, ring)
            on_error.pop_all()
        lines = [f"Serving {target!r} on {address}" for target in targets]
        lines += [f"Metrics on http://{exporter.address}/metrics"] if exporter else []
        print("\n".join(lines), flush=True)
        _wait(rings, exporter)


def _has_room(_: logging.LogRecord) -> bool:
    """A write to a pipe that nobody reads would keep the command from ending."""
    return bool(select.select([], [2], [], 1)[1])


def _exporter(address: str) -> "contextlib.closing[Metrics]":
    from trl_shared.cli.metrics import Metrics  # it needs an extra

    return contextlib.closing(Metrics(address))


def _wait(running: dict[str, LocalRing], exporter: "Metrics | None") -> None:
    """Until Ctrl-C or SIGTERM; after a shutdown too, as the rows stay readable."""
    while True:
        time.sleep(0.2)  # a signal that goes to another thread does not end a longer sleep
        for target in [target for target, ring in running.items() if ring.state().shut_down]:
            _log.info("%r has been shut down; its rows can still be read", target)
            del running[target]
        if exporter:
            exporter.follow_writers()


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

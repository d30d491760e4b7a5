"""`trl-shared top`."""

import contextlib
import itertools
import sys
import time
from pathlib import Path
from typing import Any, cast

from trl_shared.cli import inspection
from trl_shared.cli.status import fill_of, table_of_processes, title_of
from trl_shared.cli.targets import Saved, Served, resolve
from trl_shared.cli.terminal import table
from trl_shared.cli.writers import Writer, Writers
from trl_shared.ring.description import in_units, printable
from trl_shared.ring.errors import ShutDown
from trl_shared.ring.interface import BUFFER
from trl_shared.ring.local.observed import ObservedRing
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.segment import all_segments

_CLEAR = "\x1b[H\x1b[J"
_LOOK_SECONDS = 0.1  # so that few rows come and go unseen
_FAILURES = OSError, ShutDown


class _Watch:
    """One buffer, here or on a server, and its figures as they were last shown."""

    def __init__(self, place: Path | Served) -> None:
        self._place, self._writers = place, None
        self._remote = place.connect() if isinstance(place, Served) else None
        self._before, self._then = self._summary(), time.monotonic()
        self._rows: dict[int, float] = {}
        if self._before["kind"] == BUFFER:
            with contextlib.suppress(OSError):  # one of an older format shows only its counts
                self._writers = Writers(self._remote or ObservedRing(cast(Path, place)))

    def _summary(self) -> dict[str, Any]:
        if isinstance(self._place, Path):
            return inspection.summary(self._place)
        assert self._remote
        return inspection.summary_of(self._remote) | {"name": str(self._place)}

    def look(self) -> None:
        if self._writers:
            self._writers.update()

    def report(self) -> str:
        found, now = self._summary(), time.monotonic()
        seconds, before = now - self._then, self._before
        self._before, self._then = found, now
        written, sampled = (
            max(0, found.get(key, 0) - before.get(key, 0)) / seconds
            for key in ("write_count", "samples_returned")
        )
        facts = [fill_of(found) or found["kind"], in_units(found["bytes"])]
        facts += [f"{written:,.0f} written/s", f"{sampled:,.0f} sampled/s"]
        facts += ["shut down"] * bool(found.get("shut_down"))
        parts, pids = [printable(f"{title_of(found)}: {', '.join(facts)}")], None
        if isinstance(self._place, Path):
            parts.append(table_of_processes(processes := inspection.processes(self._place)))
            pids = {process["pid"] for process in processes}
        if self._writers and (writers := self._writers.all()):
            rows = [self._line(self._writers, writer, seconds, pids) for writer in writers]
            parts.append(table(["WRITER", "PROCESS", "ROWS/S", "LAST WRITE", "STATE"], rows))
            self._rows = {writer.number: writer.rows for writer in writers}
        return "\n".join(parts) + "\n"

    def _line(
        self, writers: Writers, writer: Writer, seconds: float, pids: set[int] | None
    ) -> list[Any]:
        """`pids` are those that hold the buffer, if they can be seen."""
        (pid, is_remote), now = writer.origin, time.monotonic()
        rate = (writer.rows - self._rows.get(writer.number, 0)) / seconds
        if writer.time is None:
            newer = writers.cursor - 1 - writer.ticket
            last = f"over {now - writers.start:,.1f} s and {newer:,} rows ago"
        else:
            last = f"{now - writer.time:,.1f} s ago"
        is_gone = pids is not None and pid and not is_remote and pid not in pids
        state = "writing" if rate > 0 else "gone" if is_gone else "silent"
        process = f"{pid} (remote)" if is_remote else pid or "unknown"
        return [writer.number, process, f"{rate:,.{0 if rate >= 10 else 1}f}", last, state]


class _Screen:
    """The buffers that are watched. One that fails is tried again at the next update."""

    def __init__(self, targets: list[str]) -> None:
        self._targets = {_live(target): target for target in targets}
        self._watches = {place: _Watch(place) for place in self._targets}
        self._errors: dict[Path | Served, Exception] = {}

    def _follow(self) -> None:
        for place in self._targets.keys() - self._watches.keys():
            with contextlib.suppress(OSError, ValueError):  # a new buffer may have that name now
                renewed = _live(self._targets[place])
                self._targets[renewed] = self._targets.pop(place)
        for place in self._targets or all_segments():
            if place not in self._watches:
                try:
                    self._watches[place] = _Watch(place)
                except _FAILURES as error:
                    self._errors[place] = error

    def watch(self, seconds: float) -> None:
        self._follow()
        deadline = Deadline(seconds)
        while pause := deadline.interval(_LOOK_SECONDS):
            time.sleep(pause)
            for place, watch in list(self._watches.items()):
                try:
                    watch.look()
                except _FAILURES as error:
                    self._drop(place, error)

    def _drop(self, place: Path | Served, error: Exception) -> None:
        del self._watches[place]
        self._errors[place] = error

    def report(self) -> str:
        parts = []
        for place, watch in list(self._watches.items()):
            try:
                parts.append(watch.report())
            except _FAILURES as error:
                self._drop(place, error)
        for place, cause in self._errors.items():
            if not isinstance(cause, FileNotFoundError):  # it is being made, or was removed
                parts.append(printable(f"{place}: {cause}") + "\n")
        self._errors = {}
        return "\n".join(parts or ["Nothing is shared."])


def top(targets: list[str], interval: float, count: int | None) -> None:
    if not 0 < interval <= 3600:
        raise ValueError(f"--interval must be above 0 and at most 3600 seconds, not {interval}")
    if count is not None and count < 1:
        raise ValueError(f"--count must be at least 1, not {count}")
    screen = _Screen(targets)
    with contextlib.suppress(KeyboardInterrupt):
        for _ in itertools.islice(itertools.count(), count):
            screen.watch(interval)
            print(_CLEAR * sys.stdout.isatty() + screen.report(), flush=True)


def _live(target: str) -> Path | Served:
    if isinstance(place := resolve(target), Saved):
        raise ValueError(f"{target!r} holds no live buffer; for a checkpoint, use info or peek")
    return place

"""`trl-shared ls`, `info` and `top`."""

import contextlib
import itertools
import sys
import time
from json import dumps
from pathlib import Path
from typing import Any

from trl_shared.cli import inspection
from trl_shared.shm.folder import RECORD
from trl_shared.shm.segment import all_segments

_CLEAR = "\x1b[H\x1b[J"
_WAITS = {"rows": "rows, from writers", "room": "room, from samplers"}


def ls(json: bool) -> None:
    found = list(_summaries(all_segments()).values())
    if json:
        return print(dumps(found, indent=2))
    rows = [[_title(s), s["kind"], _fill(s), in_units(s["bytes"]), s["status"]] for s in found]
    print(_table(["NAME", "KIND", "ROWS", "MEMORY", "STATUS"], rows))


def info(target: str, json: bool) -> None:
    folder = inspection.find(target)
    if not (folder / RECORD).exists():
        raise FileNotFoundError(f"{target!r} has lost its files; remove it with trl-shared rm")
    found = inspection.summary(folder)
    found.update(folder=str(folder), processes=inspection.processes(folder))
    if json:
        return print(dumps(found, indent=2))
    columns, processes = found.pop("columns", []), found.pop("processes")
    settings = found.pop("limit", None) or {}
    if not settings.get("queue_size"):
        settings.pop("uses", None)
    limit = ", ".join(f"{key}={value}" for key, value in settings.items() if value)
    print(_table([], [[key, value] for key, value in (found | {"limit": limit or None}).items()]))
    rows = [[".".join(map(str, c["key"])), c["dtype"], c["shape"], c["codec"]] for c in columns]
    print(f"\n{_table(['KEY', 'DTYPE', 'SHAPE', 'CODEC'], rows)}\n\n{_of_processes(processes)}")


def top(targets: list[str], interval: float, count: int | None) -> None:
    if not 0 < interval <= 3600:
        raise ValueError(f"--interval must be above 0 and at most 3600 seconds, not {interval}")
    if count is not None and count < 1:
        raise ValueError(f"--count must be at least 1, not {count}")
    chosen = list(map(inspection.find, targets))
    before, then = _summaries(chosen or all_segments()), time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            found, now = _summaries(chosen or all_segments()), time.monotonic()
            parts = [_live(f, s, before.get(f, s), now - then) for f, s in found.items()]
            print(
                _CLEAR * sys.stdout.isatty() + "\n".join(parts or ["Nothing is shared."]),
                flush=True,
            )
            before, then = found, now


def _live(folder: Path, now: dict[str, Any], before: dict[str, Any], seconds: float) -> str:
    written, sampled = (
        max(0, now.get(key, 0) - before.get(key, 0)) / seconds
        for key in ("write_count", "samples_returned")
    )
    rates = f"{written:,.0f} written/s, {sampled:,.0f} sampled/s"
    line = f"{_title(now)}: {_fill(now) or now['kind']}, {in_units(now['bytes'])}, {rates}"
    return f"{_printable(line)}\n{_of_processes(inspection.processes(folder))}\n"


def _summaries(folders: list[Path]) -> dict[Path, dict[str, Any]]:
    found = {}
    for folder in folders:
        try:
            found[folder] = inspection.summary(folder)
        except FileNotFoundError:  # it is being made, or removed
            continue
        except OSError as error:
            print(f"trl-shared: {error}", file=sys.stderr)
    return found


def _of_processes(processes: list[dict[str, Any]]) -> str:
    def state(process: dict[str, Any]) -> str:
        waits = ", ".join(_WAITS.get(what, f"process {what}") for what in process["waits_for"])
        return "paused" if process["paused"] else f"waits for {waits}" if waits else "running"

    rows = [[each["pid"], state(each), each["command"][:80]] for each in processes]
    return _table(["PID", "STATE", "COMMAND"], rows)


def _title(found: dict[str, Any]) -> str:
    return str(found["name"] or found["id"])


def _fill(found: dict[str, Any]) -> str:
    if "capacity" not in found:
        return f"{found['size'] or ''}"
    return f"{found['size']:,} of {found['capacity']:,} ({found['size'] / found['capacity']:.0%})"


def in_units(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _table(header: list[str], rows: list[list[Any]]) -> str:
    cells = [[_printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _printable(text: str) -> str:
    """Keys and command lines are users' text, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

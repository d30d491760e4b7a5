"""Looks at shared things from outside. It holds none, so looking neither keeps nor frees any."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.description import columns_of, printable
from trl_shared.ring.interface import BUFFER, PARAMETERS, Counts, Ring, State
from trl_shared.ring.limits import Limit
from trl_shared.ring.local import files
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.waiting import waits_of
from trl_shared.shm import segment
from trl_shared.shm.folder import RECORD, is_held, is_persistent, is_published
from trl_shared.shm.records import check_version, damaged, read_record


def find(target: str) -> Path:
    """A name, an id that `ls` showed, or, if it has a "/", the path of a buffer on a disk."""
    if "/" in target:
        return segment.persistent_in(target)
    try:
        return segment.folder_of(target)
    except FileNotFoundError:
        if found := [folder for folder in segment.all_segments() if _id(folder) == target]:
            return found[0]
        raise FileNotFoundError(
            f"nothing is named {target!r}; see trl-shared ls, or start a folder's path with ./"
        ) from None


def _id(folder: Path) -> str:
    return folder.name[-12:]


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += 512 * os.lstat(f"{parent}/{name}").st_blocks
    return total


def summary(folder: Path) -> dict[str, Any]:
    record = read_record(folder / RECORD)
    is_lasting = is_published(folder)
    found = {
        "name": record.get("name") if is_lasting else None,
        "id": str(folder.parent.parent) if is_persistent(folder) else _id(folder),
        "kind": record.get("kind", BUFFER),
        "status": "in use" if is_held(folder) else "idle" if is_lasting else "abandoned",
        "bytes": size_of(folder),
    }
    try:
        if found["kind"] in (BUFFER, PARAMETERS):
            return found | _of_ring(folder, record)
        return found | {"size": record.get("schema", {}).get("capacity")}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder, repr(error)) from None


def _of_ring(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    check_version(folder, record, core.FORMAT_VERSION)
    settings, native = Settings.checked(**record["settings"]), core.Core()
    if native.open(os.fsencode(folder)) not in (core.DONE, core.OUTDATED):
        raise damaged(folder, "the control file")
    state, limit = State._make(native.state()), files.read_limit(folder, settings)
    schema = [None, *(schema for schema, _ in files.read_schemas(folder, settings))][-1]
    return figures(settings, limit, schema, Counts.of(state), lambda name: native.count(name, 0))


def summary_of(ring: Ring) -> dict[str, Any]:
    """For one that is open, here or on a server."""
    ring.refresh()
    return {
        "name": ring.name,
        "id": ring.id[-12:],
        "kind": ring.kind,
        "status": "served",
        "bytes": ring.memory().files,
        **figures(ring.settings, ring.limit, ring.schema, ring.counts(), ring.count),
    }


def figures(
    settings: Settings,
    limit: Limit | None,
    schema: Schema | None,
    counts: Counts,
    count: Callable[[int], int],
) -> dict[str, Any]:
    """What is shown of a buffer, wherever it is. `count` reads one of its counters."""
    lanes = schema.lane_count if schema else 1
    return {
        "size": counts.waiting if limit and limit.queue_size else counts.size * lanes,
        "capacity": schema.capacity * lanes if schema else settings.max_size,
        "write_count": counts.written,
        "sample_calls": count(core.SAMPLE_CALLS),
        "samples_returned": count(core.SAMPLED_ROWS),
        "evicted_rows": count(core.EVICTED),
        "shut_down": bool(counts.shut_down),
        "limit": limit and asdict(limit),
        "columns": columns_of(schema),
    }


def summaries(folders: list[Path]) -> dict[Path, dict[str, Any]]:
    """One that cannot be read is reported, and left out."""
    found = {}
    for folder in folders:
        try:
            found[folder] = summary(folder)
        except FileNotFoundError:  # it is being made, or removed
            continue
        except OSError as error:
            print(printable(f"trl-shared: {error}"), file=sys.stderr)
    return found


def processes(folder: Path) -> list[dict[str, Any]]:
    """Those that hold it, of the ones that can be seen from here."""
    found = []
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if str(folder) in _open_files(pid):
                words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
                status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
                command, waits = " ".join(words).strip(), waits_of(folder, pid)
                is_paused = status in (b"T", b"t")
                found.append(
                    {"pid": pid, "command": command, "paused": is_paused, "waits_for": waits}
                )
    return found


def _open_files(pid: int) -> list[str]:
    names = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return names

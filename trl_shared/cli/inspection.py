"""Looks at shared things from outside. It holds none, so looking neither keeps nor frees any."""

import contextlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.interface import BUFFER, PARAMETERS, State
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
    lanes = schema.lane_count if schema else 1
    is_queue = limit and limit.queue_size
    return {
        "size": state.inserted - state.taken if is_queue else (state.cursor - state.floor) * lanes,
        "capacity": schema.capacity * lanes if schema else settings.max_size,
        "write_count": state.written,
        "sample_calls": native.count(core.SAMPLE_CALLS, 0),
        "samples_returned": native.count(core.SAMPLED_ROWS, 0),
        "evicted_rows": native.count(core.EVICTED, 0),
        "shut_down": bool(state.shut_down),
        "limit": limit and asdict(limit),
        "columns": _columns(schema) if schema else [],
    }


def _columns(schema: Schema) -> list[dict[str, Any]]:
    if isinstance(schema.structure, list):  # of parameters
        columns = {
            (name,): column for name, column in zip(schema.structure, schema.columns, strict=True)
        }
    else:
        columns = {key: schema.columns[number] for key, number in columns_by_key(schema).items()}
    return [
        {"key": key, "dtype": c.dtype, "shape": c.shape + (-1,) * c.rank, "codec": c.codec}
        for key, c in columns.items()
    ]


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

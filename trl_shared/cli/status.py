"""`trl-shared ls` and `info`."""

import contextlib
from typing import Any

from trl_shared.cli import inspection, targets
from trl_shared.cli.terminal import as_json, table
from trl_shared.ring.description import dotted, fill, in_units
from trl_shared.shm.segment import all_segments

_WAITS = {"rows": "rows, from writers", "room": "room, from samplers"}


def ls(json: bool) -> None:
    found = list(inspection.summaries(all_segments()).values())
    if json:
        return print(as_json(found))
    rows = [[title_of(s), s["kind"], fill_of(s), in_units(s["bytes"]), _status(s)] for s in found]
    print(table(["NAME", "KIND", "ROWS", "MEMORY", "STATUS"], rows))


def info(target: str, json: bool) -> None:
    found = _details(target)
    if json:
        return print(as_json(found))
    columns, processes = found.pop("columns", []), found.pop("processes", None)
    settings = found.pop("limit", None) or {}
    if not settings.get("queue_size"):
        settings.pop("uses", None)
    limit = ", ".join(f"{key}={value}" for key, value in settings.items() if value)
    print(table([], (found | {"limit": limit or None}).items()))
    rows = [[dotted(c["key"]), c["dtype"], c["shape"], c["codec"]] for c in columns]
    print(f"\n{table(['KEY', 'DTYPE', 'SHAPE', 'CODEC'], rows)}")
    if processes is not None:
        print(f"\n{table_of_processes(processes)}")


def _details(target: str) -> dict[str, Any]:
    place = targets.resolve(target)
    if isinstance(place, targets.Served):
        with contextlib.closing(place.connect()) as ring:
            return inspection.summary_of(ring) | {"address": str(place.address)}
    if isinstance(place, targets.Saved):
        from trl_shared.cli import saved  # it needs torch

        return saved.summary(place.path)
    processes = inspection.processes(place)
    return inspection.summary(place) | {"folder": str(place), "processes": processes}


def table_of_processes(processes: list[dict[str, Any]]) -> str:
    def state(process: dict[str, Any]) -> str:
        waits = ", ".join(_WAITS.get(what, f"process {what}") for what in process["waits_for"])
        return "paused" if process["paused"] else f"waits for {waits}" if waits else "running"

    rows = [[each["pid"], state(each), each["command"][:80]] for each in processes]
    return table(["PID", "STATE", "COMMAND"], rows)


def title_of(found: dict[str, Any]) -> str:
    return str(found["name"] or found["id"])


def fill_of(found: dict[str, Any]) -> str:
    if "capacity" not in found:
        return f"{found['size'] or ''}"
    return fill(found["size"], found["capacity"])


def _status(found: dict[str, Any]) -> str:
    return f"shut down, {found['status']}" if found.get("shut_down") else str(found["status"])

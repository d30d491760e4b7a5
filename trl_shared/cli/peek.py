"""`trl-shared peek`."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trl_shared.cli import inspection
from trl_shared.cli.contents.live import LiveSource
from trl_shared.cli.contents.overview import overview
from trl_shared.cli.contents.source import Source
from trl_shared.cli.status import fill_of
from trl_shared.cli.targets import Saved, Served, resolve
from trl_shared.cli.terminal import as_json, table
from trl_shared.ring.description import dotted, printable
from trl_shared.ring.errors import Outgrown
from trl_shared.ring.interface import BUFFER
from trl_shared.ring.local.observed import ObservedRing
from trl_shared.ring.schema import TEXT

_Found = dict[str, Any]

_SPREAD = "min", "median", "mean", "p99", "max"
_HEADER = "KEY", "DTYPE", "SHAPE", "MIN", "MAX", "MEAN", "NANS", "INFS", "LENGTH"


def peek(target: str, json: bool, image: str | None) -> None:
    if image is not None:
        from trl_shared.cli.contents import sheet  # it needs an extra

        sheet.check_path(image)

    def examine(source: Source, summary: _Found) -> _Found:
        found = {"target": target, "size": summary["size"], "capacity": summary["capacity"]}
        found |= overview(source)
        return found if image is None else found | {"image": sheet.write_sheet(source, image)}

    with np.errstate(all="ignore"):  # the rows may hold any values
        found = _open(target, examine)
    print(as_json(found) if json else _as_text(found))


def _open(target: str, use: Callable[[Source, _Found], _Found]) -> _Found:
    if isinstance(place := resolve(target), Saved):
        from trl_shared.cli import saved  # it needs torch

        path = place.path
        return saved.read(path, lambda it: use(saved.SavedSource(it), saved.summary_of(it, path)))
    if not isinstance(place, Served):
        _check_kind(target, inspection.summary(place)["kind"])
    ring = place.connect() if isinstance(place, Served) else ObservedRing(place)
    with contextlib.closing(ring):
        _check_kind(target, ring.kind)
        while True:
            with contextlib.suppress(Outgrown):  # a writer has just added a key
                return use(LiveSource(ring), inspection.summary_of(ring))


def _check_kind(target: str, kind: str) -> None:
    if kind != BUFFER:
        raise ValueError(f"{target!r} is a {printable(kind)}, and peek reads buffers; use info")


def _as_text(found: _Found) -> str:
    parts = [printable(f"{found['target']}: {fill_of(found)}; read {found['rows_read']:,} rows")]
    if found["columns"]:
        parts.append(table(_HEADER, map(_column_line, found["columns"])))
    episodes = found["episodes"] or {}
    spreads = {
        "episode length": episodes.get("length"),
        "episode return": episodes.get("return"),
        "priority": found["priorities"],
        "age, in rows written since": found["age"],
    }
    if rows := [[name, *(_number(s[k]) for k in _SPREAD)] for name, s in spreads.items() if s]:
        parts.append(table(["", *map(str.upper, _SPREAD)], rows))
    if episodes:
        parts.append(
            f"The newest {episodes['steps_read']:,} steps hold {episodes['count']:,} whole "
            f"episodes, and parts of {episodes['partial']:,} more."
        )
    if image := found.get("image"):
        shown = f"{image['frames']} of an episode's {image['steps']:,} frames"
        parts.append(printable(f"Drew {shown} of {dotted(image['key'])} in {image['file']}"))
    return "\n\n".join(parts)


def _column_line(column: _Found) -> list[Any]:
    is_text, lengths = column["codec"] == TEXT, ""
    figures = [_number(column[name]) for name in ("min", "max", "mean", "nans", "infs")]
    if (length := column.get("length")) and length["min"] is not None:
        low, high, mean = (_number(length[name]) for name in ("min", "max", "mean"))
        lengths = f"{low} to {high}{' bytes' * is_text}, mean {mean}"
    dtype = TEXT if is_text else column["dtype"]
    return [dotted(column["key"]), dtype, column["shape"], *figures, lengths]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    is_whole = isinstance(value, int) or 1000 <= abs(value) < 1e9
    return f"{round(value):,}" if is_whole else f"{value:.4g}"

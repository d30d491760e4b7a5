"""Tables and JSON, as the commands print them."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from trl_shared.ring.description import printable


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_json(found: Any) -> str:
    """JSON has no NaN and no infinity, so those become null."""
    return json.dumps(_finite(found), indent=2, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

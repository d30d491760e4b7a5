"""What would make a buffer fit that is too large for its memory."""

from typing import Any

from trl_shared.ring.growth import keys_of
from trl_shared.ring.schema import Column, Schema, name_of_key, twins_of


def how_to_shrink(schema: Schema) -> str:
    """A sentence about the largest plain column, or nothing if that is a small part of a row."""
    if not isinstance(schema.structure, dict):
        return ""
    columns = dict(zip(keys_of(schema), schema.columns, strict=True))
    plain = [key for key, column in columns.items() if not column.codec]
    names = {name_of_key(key) for key in columns}
    nexts = {twin for name in names for twin in twins_of(name)[1:]}
    key = max(plain, key=lambda k: (columns[k].width, name_of_key(k) not in nexts), default=())
    if not key or columns[key].width < max(64 * schema.lane_count, sum(schema.file_widths) // 8):
        return ""

    shown: Any = key[0] if len(key) == 1 else key
    compress = f"compress=[{shown!r}] helps if its values are regular, as a game's screens are"
    if (dim := _stack_dim(columns[key], len(schema.lanes))) is not None:
        return (
            f". If {shown!r} stacks frames, dedup={{{shown!r}: {dim}}} stores each once; {compress}"
        )
    if names.intersection(twins_of(name_of_key(key))[1:]):
        return f". dedup=[{shown!r}] stores it once for a step and the next; {compress}"
    return f". {compress}"


def _stack_dim(column: Column, lanes: int) -> int | None:
    """Channels are fewer than an image's rows or columns."""
    if len(shape := column.shape[lanes:]) < 3:
        return None
    return -len(shape) if len(shape) > 3 or shape[0] <= shape[-1] else -1

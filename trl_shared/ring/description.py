"""A buffer's keys and sizes, worded for people."""

from typing import Any

from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.schema import Column, Schema


def columns_of(schema: Schema | None) -> list[dict[str, Any]]:
    if schema is None:
        return []
    if isinstance(schema.structure, list):  # of parameters
        return [describe((name,), schema.columns[n]) for n, name in enumerate(schema.structure)]
    return [describe(key, schema.columns[n]) for key, n in columns_by_key(schema).items()]


def describe(key: tuple[Any, ...], column: Column) -> dict[str, Any]:
    """A size that varies is -1."""
    shape = column.shape + (-1,) * column.rank
    return {"key": key, "dtype": column.dtype, "shape": shape, "codec": column.codec}


def dotted(key: tuple[Any, ...]) -> str:
    return ".".join(map(str, key)) or "(data)"


def fill(size: int, capacity: int) -> str:
    return f"{size:,} of {capacity:,} ({size / capacity:.0%})"


def in_units(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def printable(text: str) -> str:
    """Keys, names and command lines are users' text, and must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

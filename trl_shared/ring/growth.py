"""Merges schemas by key, and moves rows between two that number their columns differently."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import MAX_COLUMNS, MAX_LATE_WIDTH, Addition, Column, Schema

_Key = tuple[Any, ...]


def _nodes(record: Any, key: _Key = ()) -> Iterator[tuple[_Key, Any]]:
    yield key, record
    if not _is_leaf(record):
        items = record["items"]
        for name, item in enumerate(items) if record["kind"] == "sequence" else items:
            yield from _nodes(item, (*key, name))


def _is_leaf(record: Any) -> bool:
    return record is None or "items" not in record


def _is_keyed(record: Any) -> bool:
    return not _is_leaf(record) and record["kind"] != "sequence"


def _leaves(record: Any, key: _Key = ()) -> list[_Key]:
    return [found for found, node in _nodes(record, key) if _is_leaf(node)]


def keys_of(schema: Schema) -> list[_Key]:
    """Each column's. A widened key has two columns."""
    keys = _leaves(schema.structure)
    for addition in schema.late:
        keys += _leaves(addition.structure) if addition.widens is None else [keys[addition.widens]]
    return keys


def columns_by_key(schema: Schema) -> dict[_Key, int]:
    return {key: column for column, key in enumerate(keys_of(schema))}


def widened(schema: Schema, column: int) -> Schema:
    addition = Addition(len(schema.columns), widens=column)
    return _extended(schema, addition, [schema.columns[column].widened()])


def _extended(schema: Schema, addition: Addition, columns: Sequence[Column]) -> Schema:
    for column in columns:  # no process could open a schema that has a bad one
        column.check_codec(schema.lanes)
    grown = replace(schema, columns=(*schema.columns, *columns), late=(*schema.late, addition))
    count = len(grown.columns)
    is_over = count > min(MAX_COLUMNS, grown.first_count + core.MAX_LATE)
    if is_over or grown.late_width > MAX_LATE_WIDTH:
        raise ValueError(
            f"keys that come after the first write can have {core.MAX_LATE:,} columns and "
            f"{MAX_LATE_WIDTH >> 20} MiB a row, of {MAX_COLUMNS:,} columns in all; put them in the "
            "first write, or store keys that keep changing as one value, with dtypes={key: object}"
        )
    return grown


def merged(schema: Schema, other: Schema) -> Schema:
    """`schema`, with late columns for what only `other` holds. Itself, if that is nothing.

    Merging a later version of a schema into it gives that version.

    Raises:
        ValueError: the two hold different things under one key.
    """
    known: dict[_Key, Any] = {}
    for structure in (schema.structure, *(a.structure for a in schema.late if a.widens is None)):
        known = dict(_nodes(structure)) | known
    ours, keys = columns_by_key(schema), keys_of(other)

    def widen(key: _Key, theirs: Column) -> Schema:
        if not ((column := schema.columns[ours[key]]).may_widen and column.widened() == theirs):
            return schema
        grown, ours[key] = widened(schema, ours[key]), len(schema.columns)
        return grown

    for addition in (Addition(0, other.structure), *other.late):
        if addition.widens is not None:
            schema = widen(keys[addition.first], other.columns[addition.first])
            continue
        columns = dict(
            zip(_leaves(addition.structure), other.columns[addition.first :], strict=False)
        )
        if new := {key: column for key, column in columns.items() if key not in ours}:
            for key, column in new.items():
                _check_place(known, key, column, schema.lanes)
            structure = _pruned(addition.structure, (), known, new)
            ours |= {key: number for number, key in enumerate(new, len(schema.columns))}
            schema = _extended(schema, Addition(len(schema.columns), structure), [*new.values()])
            known = dict(_nodes(structure)) | known

    for key, number in columns_by_key(other).items():
        theirs = other.columns[number]
        schema = widen(key, theirs)
        column = schema.columns[ours[key]]
        if column != theirs and not (theirs.may_widen and theirs.widened() == column):
            raise _conflict(key)
    return schema


def _check_place(known: dict[_Key, Any], key: _Key, column: Column, lanes: tuple[int, ...]) -> None:
    for outer in (known[key[:size]] for size in range(len(key)) if key[:size] in known):
        if not _is_keyed(outer):
            raise _conflict(key)
        if column.shape[: len(lead := (*lanes, *outer.get("shape", ())))] != lead:
            raise _conflict(key)
    if key in known:
        raise _conflict(key)


def _pruned(record: Any, key: _Key, known: dict[_Key, Any], new: dict[_Key, Column]) -> Any:
    if key not in known:
        return record
    if not _is_keyed(record) or known[key].get("class") not in (None, record.get("class")):
        raise _conflict(key)
    items = [
        [name, _pruned(item, (*key, name), known, new)]
        for name, item in record["items"]
        if new.keys() & _leaves(item, (*key, name))
    ]
    return record | {"items": items}


def _conflict(key: _Key) -> ValueError:
    return ValueError(
        f"the key {key!r} has another shape, dtype or container here than where it was first "
        "written; write it alike everywhere"
    )


def places_in(other: Schema, schema: Schema) -> list[int | None]:
    """For each column of `schema`, the one that holds its key in `other`, if any."""
    theirs = columns_by_key(other)
    return [None if c in schema.widened else theirs.get(k) for c, k in enumerate(keys_of(schema))]


class Conversion:
    """Lays the columns of `source` out as those of `target`, which has all its keys."""

    def __init__(self, source: Schema, target: Schema) -> None:
        self.source, self.target = source, target
        self.places = places_in(source, target)
        self.is_identity = source.late == target.late and keys_of(source) == keys_of(target)

    def __call__(
        self, columns: Sequence[Bytes | None], count: int, parts: int = 1, fills: bool = True
    ) -> list[Any]:
        """Each holds `count` rows, or parts of rows. With `fills`, absent keys get zeros."""
        converted = []
        target = self.target
        for place, column, width in zip(self.places, target.columns, target.widths, strict=True):
            if place is None:
                converted.append(np.zeros((count, width // parts), np.uint8) if fills else None)
            elif (rows := columns[place]) is None or self.source.columns[place] == column:
                converted.append(rows)
            else:
                converted.append(rows.view(np.int64).astype(np.float32).view(np.uint8))
        return converted

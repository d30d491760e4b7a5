"""`fields=`: the keys for the items of tuples."""

from typing import Any

from trl_shared._native import core
from trl_shared.layout.keys import Key, as_key
from trl_shared.layout.layout import LABELS


def checked_fields(fields: Any) -> tuple[str | Key, ...] | None:
    if fields is None:
        return None
    items = fields if isinstance(fields, list | tuple) else ()
    keys = [as_key(tuple(item) if isinstance(item, list) else item) for item in items]
    paths = [key for key in keys if key]
    if not paths or len(set(paths)) != len(keys):
        raise ValueError(
            f"fields must be distinct keys, such as ('state', ('next', 'state')), not {fields!r}"
        )
    if reserved := {path[0] for path in paths} & set(LABELS):
        raise ValueError(f"the buffer itself sets {sorted(reserved)}; give that field another name")
    return tuple(path[0] if len(path) == 1 else path for path in paths)


def name_rows(fields: Any, data: Any) -> Any:
    """`name_row`, for a tuple of arrays or for a list of rows."""
    if not isinstance(data, list):
        return name_row(fields, data)
    return (fields and core.name_rows(fields, data)) or [name_row(fields, row) for row in data]


def name_row(fields: Any, data: Any) -> Any:
    """Makes a dict of a tuple."""
    if fields is None or not isinstance(data, tuple | list):
        return data
    if set(getattr(data, "_fields", ())) == set(fields):  # a named tuple, in any order
        return {name: getattr(data, str(name)) for name in fields}
    if len(data) != len(fields):
        raise ValueError(
            f"a tuple has {len(data)} items, but fields names {len(fields)}: {fields}; give one "
            "item for each field"
        )
    return dict(zip(fields, data, strict=True))

"""Nested keys, and how errors name them."""

from typing import Any

Key = tuple[Any, ...]


def as_key(index: Any) -> Key | None:
    """The path of a nested key, or None if `index` is not one."""
    if isinstance(index, str):
        return (index,)
    if not isinstance(index, tuple) or not index:
        return None
    parts = [as_key(part) for part in index]
    return tuple(name for part in parts for name in part or ()) if all(parts) else None


def describe(key: Key) -> str:
    return f"column {key[0] if len(key) == 1 else key!r}" if key else "the data"

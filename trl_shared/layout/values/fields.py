"""Containers that name their items, as a dict does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trl_shared.layout.keys import Key, describe


def named_fields(data: Any) -> dict[Any, Any] | None:
    """Those of a dataclass, a structured array or a DataFrame. None for all else."""
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    names = getattr(getattr(data, "dtype", None), "names", None)
    if not names and hasattr(data, "__array__"):
        names = list(getattr(data, "columns", ()))
    if names and all(isinstance(name, str | tuple) for name in names):
        return {name: data[name] for name in names}
    return None


def tuple_fields(data: tuple[Any, ...]) -> dict[str, Any]:
    """A named tuple's fields, or else the items under "0", "1" and so on."""
    return dict(zip(getattr(data, "_fields", map(str, range(len(data)))), data, strict=True))


def entries_of(data: Any, key: Key) -> Mapping[Any, Any]:
    """As in a TensorDict, a tuple among a dict's keys is a path."""
    given = data if type(data) is dict else dict(data.items())
    if tuple not in map(type, given):
        return given
    groups: dict[Any, dict[Key, Any]] = {}
    for name, value in given.items():
        head, *rest = name if isinstance(name, tuple) and name else (name,)
        group = groups.setdefault(head, {})
        if group and (not rest or () in group):
            raise KeyError(f"{describe((*key, head))} is given twice; use one form of its key")
        group[tuple(rest)] = value
    return {name: group.get((), group) for name, group in groups.items()}

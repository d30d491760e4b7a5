"""From a constructor's keywords to a buffer's settings."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trl_shared.layout.infer import OBJECT
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.casts import name_of
from trl_shared.ring.schema import Settings


class Wanted(NamedTuple):
    settings: Settings
    left_out: list[str]  # the settings for which a buffer that exists keeps its own

    @classmethod
    def of(cls, backend: Backend, max_size: int, **keywords: Any) -> "Wanted":
        given = {name: value for name, value in keywords.items() if value is not None}
        for name in given.keys() & {"compress", "optional"}:
            given[name] = _keys(name, given[name])
        if "dtypes" in given:
            given["dtypes"] = _dtypes(backend, given["dtypes"])
        if "dedup" in given:
            given["dedup"] = _stacks(given["dedup"])
        if (ragged := given.get("ragged")) is not None:
            given["ragged"] = [()] if ragged is True else _keys("ragged", ragged)
        settings = Settings.checked(max_size, **given)
        if both := {*settings.ragged} & {*settings.compress, *dict(settings.dedup)}:
            raise ValueError(
                f"{describe(both.pop())} cannot be ragged and have dedup= or compress= too; name "
                "it in only one of them"
            )
        return cls(settings, [name for name in keywords if name not in given])


def _key(item: Any) -> Key | None:
    """A configuration file has lists where a script has tuples."""
    is_path = isinstance(item, Iterable) and not isinstance(item, str | bytes)
    return as_key(tuple(item) if is_path else item)


def _keys(name: str, value: Any) -> list[Key | None]:
    given = [value] if isinstance(value, str) else value or []
    keys = [_key(item) for item in (given if isinstance(given, Iterable) else [None])]
    if not all(keys) or isinstance(value, Mapping):
        raise TypeError(
            f"{name} must list keys, as in ['pixels', ('next', 'pixels')], not {value!r}"
        )
    return keys


def _stacks(value: Any) -> list[tuple[Key | None, Any]]:
    """Each key of `dedup`, and the dimension of its stack if it has one."""
    try:
        if isinstance(value, Mapping):
            return list(zip(_keys("dedup", list(value)), value.values(), strict=True))
        return [(key, None) for key in _keys("dedup", value)]
    except TypeError:
        raise TypeError(
            "dedup must map keys to the dimensions of their stacks, as in {'pixels': -3}, or list "
            f"keys, as in ['observation'], not {value!r}"
        ) from None


def _dtypes(backend: Backend, value: Any) -> list[tuple[Key, str]]:
    if not isinstance(value, Mapping) or not all(map(as_key, value)):
        raise TypeError(
            f"dtypes must map keys to dtypes, as in {{('next', 'reward'): torch.float32, 'info': "
            f"object}}, not {value!r}"
        )
    return list({as_key(key) or (): _dtype(backend, d) for key, d in value.items()}.items())


def _dtype(backend: Backend, dtype: Any) -> str:
    name = name_of(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    if name != OBJECT and backend.dtype_named(name) is None:
        raise TypeError(f"{dtype!r} in dtypes is no dtype of numbers; pass one, or object")
    return name if name == OBJECT else name_of(backend.dtype_named(name))

"""Turns errors, passed alone or with a batch, into one checked float32 per transition (G5)."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.layout import late
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.layout import BatchForm, Layout
from trl_shared.layout.leaves import ABSENT
from trl_shared.layout.tree import NewValue
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.indexed import Indexed
from trl_shared.layout.values.ragged import Gatherer, Ragged
from trl_shared.ring.interface import Store
from trl_shared.ring.schema import PRIORITY_BYTES

REDUCTIONS: dict[str, Callable[[Any], Any]] = {
    "max": lambda errors: errors.max(1),
    "min": lambda errors: errors.min(1),
    "mean": lambda errors: errors.mean(1),
    "median": lambda errors: np.sort(errors)[:, (errors.shape[1] - 1) // 2].copy(),  # as in torch
    "sum": lambda errors: errors.sum(1),
}


# Where a TensorDict buffer finds priorities in its data: their key, their reduction, and False to
# write that key as if it were any other. A plain tuple, as every write makes one.
PriorityKey = tuple[Any, str, bool]


def checked(
    backend: Backend, errors: Any, count: int, name: Any, reduction: str | None = None
) -> Any:
    """`errors` is as `as_array` gives it. With `reduction`, it may hold several per transition."""
    size = math.prod(errors.shape)
    if size != count and (reduction is None or not count or not size or size % count):
        raise ValueError(
            f"{name!r} has shape {tuple(errors.shape)}, but {count} transitions need a priority; "
            "give one for each"
        )
    if casts.kind_of(errors.dtype) == casts.COMPLEX:
        raise TypeError(f"{name!r} is complex, but a priority is real; take its abs()")
    errors = backend.as_float32(errors)
    # Before the reduction too, which would hide a bad error among good ones.
    if (position := core.find_bad_priority(backend.address(errors), size)) >= 0:
        raise ValueError(
            f"{name!r} holds {errors.reshape(-1)[position].item()} at position {position}, but a "
            "priority must be finite as a float32, and not negative; pass absolute errors, and "
            "look for a loss that has diverged"
        )
    if size == count or reduction is None:
        return errors
    with np.errstate(over="ignore"):
        reduced = REDUCTIONS[reduction](backend.to_numpy(errors).reshape(count, -1))
    return checked(backend, backend.from_numpy(reduced), count, name)


def per_row(backend: Backend, errors: Sequence[Any], name: Any, reduction: str) -> Any:
    """`checked`, for a ragged value of each transition."""
    parts = [checked(backend, backend.as_array(e, (name,)), 1, name, reduction) for e in errors]
    return backend.from_numpy(np.array([part.item() for part in parts], np.float32))


_LARGEST = 1e30  # leaves room for a sum


def as_stored(layout: Layout, addresses: list[int], count: int, key: PriorityKey) -> int | None:
    """The address of the priorities, if their column holds just those. 0 if they are not used."""
    if not key[2] or (number := layout.column_of(key[0])) is None:
        return 0
    column, lanes = layout.schema.columns[number], layout.lane_count
    is_plain = column.dtype == "float32" and column.width == PRIORITY_BYTES * lanes
    is_good = is_plain and core.find_bad_priority(addresses[number], count * lanes) < 0
    return addresses[number] if is_good else None


def _find_in_columns(
    store: Store, layout: Layout, arrays: list[Any], count: int, priority_key: PriorityKey
) -> Any:
    key, _, is_used = priority_key
    if (column := layout.column_of(key)) is None or not is_used:
        return None
    if isinstance(errors := arrays[column], Indexed):
        is_meant = isinstance(errors, Ragged) and store.has_priorities()
        return _checked(layout, errors, count, priority_key) if is_meant else None
    try:
        return _checked(layout, errors, count, priority_key)
    except (TypeError, ValueError):
        if store.has_priorities():
            raise
    # Nobody draws by priority so far, so the key may hold anything. Somebody may yet.
    if casts.kind_of(errors.dtype) != casts.REAL or 0 in errors.shape:
        return None
    backend, maximum = layout.backend, store.running_maximum()
    values = backend.to_numpy(backend.as_float32(errors))
    values = np.where((values >= 0) & (values <= _LARGEST), values, np.float32(maximum))
    return _checked(layout, backend.from_numpy(values), count, priority_key)


def columns_and_priorities(
    store: Store,
    data: object,
    form: BatchForm,
    priority_key: PriorityKey | None,
    layout: Layout,
) -> tuple[list[Any], int, Any]:
    """`Layout.columns_of`, and the priorities. Where those are used, their key is optional."""
    values, notes = layout.split(data, form)
    if priority_key is None:
        return *layout.conformed(values, notes, form), None
    key, _, is_used = priority_key
    column, path = layout.column_of(key), as_key(key) or (key,)
    if column not in notes.gaps and path not in notes.new:
        arrays, count = layout.conformed(values, notes, form)
        return arrays, count, _find_in_columns(store, layout, arrays, count, priority_key)
    if not store.has_priorities():
        return *layout.conformed(values, notes, form), None

    if column is not None:
        if values[column] is not ABSENT:
            raise _partly_missing(path)
        notes.gaps.remove(column)
        arrays, count = layout.conformed(values, notes, form)
        if not isinstance(blank := arrays[column], Indexed):
            blank[...] = store.running_maximum()
        return arrays, count, None
    errors = _errors_beside(layout, data, form, path, values, notes.new.pop(path))
    arrays, count = layout.conformed(values, notes, form)
    return arrays, count, _checked(layout, errors, count, priority_key) if is_used else None


def _errors_beside(
    layout: Layout, data: Any, form: BatchForm, key: Key, values: list[Any], found: NewValue
) -> Any:
    """Those under a key that the rows do not store."""
    source = late.Rows(data, form, layout.ndim)
    wider = type(layout)(late.with_keys(layout, {key: found}, values, source))
    values, notes = wider.split(data, form)
    if (column := len(values) - 1) in notes.gaps:
        raise _partly_missing(key)
    if (leaf := wider.leaves[column]).is_ragged:
        errors = leaf.convert(values[column], form.batched + leaf.ndim)
    else:
        errors = layout.backend.as_array(values[column], key)
    return errors.swapaxes(0, form.time_dim) if form.time_dim else errors


def _partly_missing(key: Key) -> KeyError:
    return KeyError(f"{describe(key)} is missing from some of the rows; give it to all, or to none")


def _checked(layout: Layout, errors: Any, count: int, priority_key: PriorityKey) -> Any:
    (key, reduction, _), backend = priority_key, layout.backend
    if isinstance(errors, Ragged):
        flat, offsets = Gatherer(backend, errors).packed()
        parts = [flat[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        return per_row(backend, parts, key, reduction)
    return checked(backend, errors, count * layout.lane_count, key, reduction)

"""Turns errors, passed alone or with a batch, into one checked float32 per transition (G5)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout import late
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.layout import BatchForm
from trl_shared.layout.leaves import ABSENT
from trl_shared.layout.tree import NewValue
from trl_shared.layout.values.ragged import Ragged
from trl_shared.ring.interface import Store
from trl_shared.rows.backend import as_tensor
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.ragged import as_lists
from trl_shared.tensors.threads import on_one_thread

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "max": lambda errors: errors.amax(1),
    "min": lambda errors: errors.amin(1),
    "mean": lambda errors: errors.mean(1),
    "median": lambda errors: errors.median(1).values,
    "sum": lambda errors: errors.sum(1),
}


# Where a TensorDict buffer finds priorities in its data: their key, their reduction, and False to
# write that key as if it were any other. A plain tuple, as every write makes one.
PriorityKey = tuple[Any, str, bool]


def checked(errors: Tensor, count: int, name: Any, reduction: str | None = None) -> Tensor:
    """`errors` is dense and on the CPU. With `reduction`, it may hold several per transition."""
    size = errors.numel()
    if size != count and (reduction is None or not count or not size or size % count):
        raise ValueError(
            f"{name!r} has shape {tuple(errors.shape)}, but {count} transitions need a priority; "
            "give one for each"
        )
    if errors.dtype is not torch.float32 or not errors.is_contiguous():
        if errors.is_complex():
            raise TypeError(f"{name!r} is complex, but a priority is real; take its abs()")
        errors = on_one_thread(lambda: errors.to(torch.float32).contiguous())
    # Before the reduction too, which would hide a bad error among good ones.
    if (position := core.find_bad_priority(errors.data_ptr(), size)) >= 0:
        raise ValueError(
            f"{name!r} holds {errors.reshape(-1)[position].item()} at position {position}, but a "
            "priority must be finite as a float32, and not negative; pass absolute errors, and "
            "look for a loss that has diverged"
        )
    if size == count or reduction is None:
        return errors
    reduce = REDUCTIONS[reduction]
    return checked(on_one_thread(lambda: reduce(errors.reshape(count, -1))), count, name)


def per_row(errors: Sequence[Any], name: Any, reduction: str) -> Tensor:
    """`checked`, for a ragged value of each transition."""
    parts = [checked(as_tensor(part, (name,)), 1, name, reduction).view(1) for part in errors]
    return torch.cat(parts)


_LARGEST = 1e30  # leaves room for a sum


def find_in_columns(
    store: Store, layout: TensorLayout, tensors: list[Any], count: int, priority_key: PriorityKey
) -> Tensor | None:
    """The priorities in a batch's columns."""
    key, _, is_used = priority_key
    if (column := layout.column_of(key)) is None or not is_used:
        return None
    if isinstance(tensors[column], Ragged) and store.has_priorities():
        return _checked(layout, tensors[column], count, priority_key)
    if not isinstance(tensors[column], Tensor):
        return None
    try:
        return _checked(layout, tensors[column], count, priority_key)
    except (TypeError, ValueError):
        if store.has_priorities():
            raise
    # Nobody draws by priority so far, so the key may hold anything. Somebody may yet.
    if not (errors := tensors[column].detach()).is_floating_point() or not errors.numel():
        return None
    maximum = store.running_maximum()

    def repaired() -> Tensor:
        values: Tensor = errors.float()
        return values.where((values >= 0) & (values <= _LARGEST), maximum)

    return _checked(layout, on_one_thread(repaired), count, priority_key)


def columns_and_priorities(
    store: Store,
    data: object,
    form: BatchForm,
    priority_key: PriorityKey | None,
    layout: TensorLayout,
) -> tuple[list[Tensor], int, Tensor | None]:
    """`Layout.columns_of`, and the priorities. Where those are used, their key is optional."""
    values, notes = layout.split(data, form)
    if priority_key is None:
        return *layout.conformed(values, notes, form), None
    key, _, is_used = priority_key
    column, path = layout.column_of(key), as_key(key) or (key,)
    if column not in notes.gaps and path not in notes.new:
        tensors, count = layout.conformed(values, notes, form)
        return tensors, count, find_in_columns(store, layout, tensors, count, priority_key)
    if not store.has_priorities():
        return *layout.conformed(values, notes, form), None

    if column is not None:
        if values[column] is not ABSENT:
            raise _partly_missing(path)
        notes.gaps.remove(column)
        tensors, count = layout.conformed(values, notes, form)
        if isinstance(tensors[column], Tensor):
            tensors[column] = torch.full_like(tensors[column], store.running_maximum())
        return tensors, count, None
    errors = _errors_beside(layout, data, form, path, values, notes.new.pop(path))
    tensors, count = layout.conformed(values, notes, form)
    return tensors, count, _checked(layout, errors, count, priority_key) if is_used else None


def _errors_beside(
    layout: TensorLayout, data: Any, form: BatchForm, key: Key, values: list[Any], found: NewValue
) -> Any:
    """Those under a key that the rows do not store."""
    source = late.Rows(data, form, layout.ndim)
    wider = TensorLayout(late.with_keys(layout, {key: found}, values, source))
    values, notes = wider.split(data, form)
    if (column := len(values) - 1) in notes.gaps:
        raise _partly_missing(key)
    if (leaf := wider.leaves[column]).is_ragged:
        errors = leaf.convert(values[column], form.batched + leaf.ndim)
    else:
        errors = as_tensor(values[column], key)
    return errors.swapaxes(0, form.time_dim) if form.time_dim else errors


def _partly_missing(key: Key) -> KeyError:
    return KeyError(f"{describe(key)} is missing from some of the rows; give it to all, or to none")


def _checked(layout: TensorLayout, errors: Any, count: int, priority_key: PriorityKey) -> Tensor:
    key, reduction, _ = priority_key
    if isinstance(errors, Ragged):
        return per_row(as_lists(errors.reshape(-1)), key, reduction)
    return checked(as_tensor(errors, (key,)), count * layout.lane_count, key, reduction)

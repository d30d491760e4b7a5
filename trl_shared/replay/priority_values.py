"""Turns errors, as users pass them, into one checked float32 per transition (G5)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared._threads import on_one_thread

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

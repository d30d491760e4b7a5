"""From `update_priority` to the rows, by way of the sampler."""

import warnings
from functools import partial
from typing import Any, cast

from torch import Tensor
from torchrl.data import SliceSampler

from trl_shared.layout.priorities import PriorityKey
from trl_shared.replay.engine import parts
from trl_shared.replay.units.stock import has_anchors
from trl_shared.rows import priority_updates


def update(buffer: Any, index: Any, priority: Any, generations: Tensor | None) -> None:
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    if engine.is_prioritized and engine.has_own_sampler:
        sampler._update(rows, index, priority, generations)
    elif engine.is_prioritized or not rows.store.has_priorities():
        call = partial(sampler.update_priority, index, priority, storage=buffer._storage)
        priority_updates.across_override(call, index, generations)
    else:
        priority_updates.update(rows, index, priority, generations)
        if not engine.has_warned_of_uniform:
            engine.has_warned_of_uniform = True
            warnings.warn(
                f"this handle updates priorities, but its {type(sampler).__name__} does not sample "
                "by them; a sampler belongs to one handle, so pass "
                "sampler=SharedPrioritizedSampler() to attach(), connect() or load()",
                stacklevel=3,
            )


def update_from_batch(buffer: Any, data: Any, is_overridden: bool) -> None:
    """`is_overridden` says that the buffer's `update_priority` is a user's."""
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    if not (engine.is_prioritized or rows.store.has_priorities()):
        return
    is_anchored = has_anchors(buffer._sample_unit) and "anchor_index" in data
    is_usual = (
        engine.has_own_sampler
        and not is_anchored
        and (engine.is_prioritized or engine.has_warned_of_uniform)
        and not (is_overridden or getattr(sampler, "_max_priority_within_buffer", False))
    )
    if is_usual and rows.try_update_priorities(data, buffer.priority_key):
        return
    key = cast(PriorityKey, parts.priority_key(buffer))
    has_slices = engine.is_prioritized and isinstance(sampler, SliceSampler)
    index, priority, generations = priority_updates.from_batch(rows, data, key, has_slices)
    if is_anchored:
        index, priority, generations = priority_updates.to_anchors(
            rows, data, index, priority, generations
        )
    if is_overridden:
        priority_updates.across_override(
            partial(buffer.update_priority, index, priority), index, generations
        )
    else:
        update(buffer, index, priority, generations)

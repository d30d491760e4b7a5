"""Finds the priorities that an actor sent with a batch."""

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared._threads import on_one_thread
from trl_shared.replay._compat import CPU
from trl_shared.replay.layout import Form, Layout, clean
from trl_shared.replay.priority_values import PriorityKey, checked
from trl_shared.replay.values import as_tensor
from trl_shared.ring.base import AnyRing

_LARGEST = 1e30  # leaves room for a sum


def among(
    ring: AnyRing, layout: Layout, tensors: list[Tensor], count: int, source: PriorityKey
) -> Tensor | None:
    """The priorities in a batch's columns."""
    key, _, is_used = source
    if (column := layout.column_of(key)) is None or not is_used:
        return None
    if not isinstance(tensors[column], Tensor):  # text
        return None
    try:
        return _checked(layout, tensors[column], count, source)
    except (TypeError, ValueError):
        if ring.has_priorities():
            raise
    # Nobody draws by priority so far, so the key may hold anything. Somebody may yet.
    if not (errors := tensors[column].detach()).is_floating_point() or not errors.numel():
        return None
    maximum = ring.running_maximum()

    def mended() -> Tensor:
        values = errors.float()
        return values.where((values >= 0) & (values <= _LARGEST), maximum)

    return _checked(layout, on_one_thread(mended), count, source)


def columns_of(
    ring: AnyRing, layout: Layout, data: object, form: Form, source: PriorityKey | None
) -> tuple[list[Tensor], int, Tensor | None]:
    """`Layout.columns_of`, and the priorities. Where those are used, their key is optional."""
    try:
        tensors, count = layout.columns_of(data, form)
    except KeyError:
        if source is None or not ring.has_priorities():
            raise
        ndim = max(ring.settings.ndim, form.time_dim + 1)
        if type(batch := clean(data, ndim, form.batched, layout)) is not TensorDict:
            raise
    else:
        return tensors, count, source and among(ring, layout, tensors, count, source)

    key, _, is_used = source
    errors = batch.pop(key, None)
    if (column := layout.column_of(key)) is not None:
        lead = (batch.batch_size[form.time_dim],) if form.batched else ()
        maximum = torch.tensor(ring.running_maximum(), device=CPU)
        filler = maximum.to(layout.dtypes[column]).expand(lead + layout.shapes[column])
        filler = filler.transpose(0, form.time_dim) if form.time_dim else filler
        batch.set(key, filler if errors is None else errors)
    tensors, count = layout.columns_of(batch, form)
    if errors is None or not is_used:
        return tensors, count, None
    errors = errors.transpose(0, form.time_dim) if form.time_dim else errors
    return tensors, count, _checked(layout, errors, count, source)


def _checked(layout: Layout, errors: Tensor, count: int, source: PriorityKey) -> Tensor:
    key, reduction, _ = source
    return checked(as_tensor(errors, (key,)), count * layout.lane_count, key, reduction)

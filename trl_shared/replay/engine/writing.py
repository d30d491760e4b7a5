"""From `add` and `extend` to the writer, by way of transforms and users' overrides."""

from functools import partial
from typing import Any

import torch
from tensordict import is_tensor_collection

from trl_shared.replay.compat.torchrl_private import REPLAY_SERVICE
from trl_shared.replay.engine import labels, parts, transforming
from trl_shared.replay.transforms.multi_step import multi_steps
from trl_shared.replay.writer import SharedMaxValueWriter, SharedWriter, kept_slot
from trl_shared.rows.layout import clean
from trl_shared.tensors.torch_private import CPU


def add_through_writer(buffer: Any, data: Any, timeout: float | None = None) -> Any:
    """TorchRL's hook `_add`."""
    if not isinstance(writer := buffer._writer, SharedWriter):
        return writer.add(data)
    return writer.add(data, timeout=timeout, _priority_key=parts.priority_key(buffer))


def extend_through_writer(
    buffer: Any, data: Any, *, update_priority: bool | None = True, timeout: float | None = None
) -> Any:
    """TorchRL's hook `_extend`."""
    if not isinstance(writer := buffer._writer, SharedWriter):
        return writer.extend(data)
    key = parts.priority_key(buffer, update_priority is not False)
    return writer.extend(data, timeout=timeout, time_dim=buffer._dim_extend, _priority_key=key)


def write(
    buffer: Any, data: Any, batched: bool, timeout: float | None, has_priorities: bool = True
) -> Any:
    """Writes rows that need no more transforming, and returns their indices."""
    writer, storage, cls = buffer._writer, buffer._storage, type(buffer)
    is_usual = (
        (cls._extend is extend_through_writer if batched else cls._add is add_through_writer)
        and (
            type(writer) is SharedWriter
            or (type(writer) is SharedMaxValueWriter and buffer._is_tensordict)
        )
        and writer._storage is storage
        and storage.ndim == 1
        and not buffer._dim_extend
    )
    if not is_usual:
        return _write_through_hooks(buffer, data, batched, timeout, has_priorities)
    key = parts.priority_key(buffer, has_priorities)
    slots = storage._rows.append(data, batched, 0, timeout, writer._streams, key)
    if key and REPLAY_SERVICE not in buffer.__dict__ and not labels.try_label(data, slots):
        labels.label(buffer, data, slots, batched)
    return slots if batched else kept_slot(storage._rows, slots.tolist())


def _write_through_hooks(
    buffer: Any, data: Any, batched: bool, timeout: float | None, has_priorities: bool
) -> Any:
    # Users' overrides know no timeout, so a keyword is passed only when it is needed.
    if not batched:
        index = buffer._add(data) if timeout is None else buffer._add(data, timeout)
    elif timeout is not None:
        index = buffer._extend(data, update_priority=has_priorities, timeout=timeout)
    else:
        index = (
            buffer._extend(data) if has_priorities else buffer._extend(data, update_priority=False)
        )
    if buffer._is_tensordict and index is not None and REPLAY_SERVICE not in buffer.__dict__:
        labels.label(buffer, data, torch.as_tensor(index, device=CPU), batched)
    return index


def transform_and_write(
    buffer: Any, data: Any, batched: bool, timeout: float | None, has_priorities: bool = True
) -> Any:
    # As in TorchRL, a plain buffer's transforms see one row as a trajectory of one step.
    as_step = not batched and is_tensor_collection(data)
    if buffer._is_tensordict:
        as_step = not batched and bool(multi_steps(buffer._transform))
        if not is_tensor_collection(data):
            ndim = max(buffer._storage.ndim, buffer._dim_extend * batched + 1)
            rows = buffer._storage._rows
            data, integers = clean(data, ndim, batched, rows.store.settings, rows.known_layout)
            rows.integer_keys |= integers

    state, given = buffer._trl_shared.multi_step, data.unsqueeze(-1) if as_step else data
    data, held = state.run(buffer._transform, partial(transforming.inverse, buffer), given)
    if data is None:
        index = torch.zeros((0, buffer._storage.ndim), dtype=torch.int64, device=CPU)
    else:
        index = write(
            buffer, data.squeeze(-1) if as_step else data, batched, timeout, has_priorities
        )
    state.held = held
    return index

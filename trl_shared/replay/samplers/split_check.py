"""Notices where TorchRL's `SliceSampler` would cross a reset, and ours does not."""

import warnings
from typing import Any

import numpy as np
import torch

from trl_shared.replay.samplers.episode_keys import flag_columns
from trl_shared.rows import indexing
from trl_shared.rows.rows import Rows

_CELLS = 1 << 16  # looked at in one check


class SplitCheck:
    """Warns once. It looks again each time that the rows written have grown by an eighth."""

    def __init__(self) -> None:
        self._due: float = 0

    def run(self, rows: Rows, sampler: Any) -> None:
        if sampler.cross_resets or (written := rows.store.counts(cached=True).written) < self._due:
            return
        self._due = written + written // 8 + 1
        if rows.retry_if_emptied(lambda: _has_split_id(rows, sampler)):
            self._due = np.inf
            warnings.warn(
                "a done flag or is_init lies between rows of one trajectory id. TorchRL's "
                "SliceSampler would draw slices across it, but on a SharedStorage an episode ends "
                "there; to go by the id alone, use SharedSliceSampler(..., cross_resets=True)",
                stacklevel=2,
            )


def _has_split_id(rows: Rows, sampler: Any) -> bool:
    layout = rows.layout
    if not (found := flag_columns(layout, sampler)):
        return False
    (id_column, starts, ends), lanes = found, layout.lane_count
    slots = indexing.live_slots(slice(-_CELLS // lanes, None), rows.store.live())
    streams = torch.empty_like(slots)
    tensors, generations = rows.read(slots, [id_column, *starts, *ends], streams=streams.data_ptr())
    ids, *flags = (tensor.reshape(-1) for tensor in tensors)
    ids = ids.double() if ids.is_floating_point() else ids

    tickets = (generations * layout.schema.capacity + slots).numpy().repeat(lanes)
    keys = np.stack(
        [
            np.tile(np.arange(lanes), len(slots)),
            streams.numpy().repeat(lanes),
            np.unique(ids.numpy(), return_inverse=True)[1],
        ]
    )
    order = np.lexsort([tickets, *keys])
    is_split = np.zeros(max(0, order.size - 1), bool)
    for number, flag in enumerate(flags):
        is_split |= flag.bool().numpy()[order[1:] if number < len(starts) else order[:-1]]
    return bool((is_split & (np.diff(keys[:, order]) == 0).all(0)).any())

"""Reads the steps of episodes that a sampler's index has located."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.rows import Rows


class Steps(NamedTuple):
    """Transitions that were read, one group of them after another."""

    tensors: list[Any]
    cells: Tensor
    generations: Tensor
    is_intact: Any  # per group: whether all of its steps are the ones that were located


def read_steps(
    rows: Rows, cells: Integers, generations: Integers, columns: Sequence[int] | None = None
) -> Steps:
    """`cells` may have a row for each group. Raises `DeadSlot` if the buffer was emptied since."""
    indices = torch.from_numpy(cells.flatten())
    tensors, found = rows.read(indices, columns, True, rows.pool)
    is_intact = found.numpy().reshape(cells.shape) == generations
    if cells.ndim > 1:  # NumPy is slow to reduce many short rows
        is_intact = is_intact.all(1) if b"\0" in is_intact.tobytes() else is_intact[:, 0].copy()
    return Steps(tensors, indices, found, is_intact)

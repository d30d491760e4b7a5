"""Reads the steps of episodes that a sampler's index has located."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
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
    if core.view(found.data_ptr(), found.nbytes).tobytes() == generations.tobytes():
        return Steps(tensors, indices, found, np.full(len(cells), True))
    is_intact = found.numpy().reshape(cells.shape) == generations
    return Steps(tensors, indices, found, is_intact.all(1) if cells.ndim > 1 else is_intact)

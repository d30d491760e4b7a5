"""Reads the steps of episodes that a sampler's index has located."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.rows import Rows


class Steps(NamedTuple):
    """Transitions that were read, in a shape whose first dimension counts groups of them."""

    tensors: list[Any]
    cells: Tensor
    generations: Tensor
    is_intact: Any  # per group: whether all of its steps are the ones that were located


def read_steps(
    rows: Rows, cells: Integers, generations: Integers, columns: Sequence[int] | None = None
) -> Steps:
    """Raises `DeadSlot` if the buffer has been emptied since."""
    indices = torch.from_numpy(np.ascontiguousarray(cells))
    tensors, found = rows.read(indices, columns, True, rows.pool)
    return Steps(
        tensors, indices, found, (found.numpy() == generations).all(tuple(range(1, cells.ndim)))
    )

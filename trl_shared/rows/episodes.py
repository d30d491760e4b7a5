"""Reads the steps of episodes that a sampler's index has located."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.rows import Rows


class Steps(NamedTuple):
    """Transitions that were read, one group of them after another."""

    tensors: list[Any]
    cells: Integers
    generations: Integers
    is_intact: Any  # per group: whether all of its steps are the ones that were located


def read_steps(
    rows: Rows, cells: Integers, generations: Integers, columns: Sequence[int] | None = None
) -> Steps:
    """`cells` may have a row for each group. Raises `DeadSlot` if the buffer was emptied since."""
    flat = cells.astype(np.int64, "C").reshape(-1)
    tensors, found = rows.read_cells(flat, columns)
    if cells.ndim == 1:
        return Steps(tensors, flat, found, found == generations)
    if found.tobytes() == generations.tobytes():  # which is much quicker than `all`
        return Steps(tensors, flat, found, np.ones(len(cells), bool))
    return Steps(tensors, flat, found, (found.reshape(cells.shape) == generations).all(1))

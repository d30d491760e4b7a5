"""Passes over rows or episodes without replacement, which several learners can divide."""

import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from trl_shared.ring.sampler_index import Integers
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.runtime.arguments import whole_number
from trl_shared.tensors.torch_private import CPU


class World(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    def checked(cls, rank: Any, size: Any) -> "World":
        if (rank is None) != (size is None):
            raise ValueError("rank and world_size go together; pass both, or neither")
        if size is None:
            return ALONE
        size = whole_number("world_size", size, 1, MAX_SIZE)
        return cls(whole_number("rank", rank, 0, size - 1), size)


ALONE = World()


class Epochs:
    """The ranks of a world share nothing. Each works out the same order, and takes its share."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._source: Hashable = None
        self._number = 0
        self._left: Integers | None = None

    @property
    def left(self) -> Integers:
        assert self._left is not None
        return self._left

    def is_due(self, source: Hashable) -> bool:
        """`source` says what there is to draw, alike on every rank. Another one ends the epoch."""
        return self._left is None or source != self._source

    def begin(self, source: Hashable, length: int, shuffles: bool, generator: Any) -> None:
        self._number = self._number + 1 if source == self._source else 0
        self._source = source
        if self.world.size > 1:
            digest = hashlib.sha256(repr((source, self._number)).encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        order = torch.randperm(length, generator=generator, device=CPU) if shuffles else None
        self._left = np.arange(length) if order is None else order.numpy()

    def take(self, count: int, sampler: Any) -> Integers:
        """This rank's next positions. It sets the sampler's `ran_out`, as TorchRL's does."""
        (rank, ranks), size = self.world, self.left.size
        if sampler.drop_last and size < count * ranks:
            self._left = None
            raise ValueError(
                f"The batch size ({count * ranks} in all) is greater than the storage capacity "
                f"({size} to draw); use smaller batches, or drop_last=False"
            )
        taken = min(size, count * ranks)
        # The last batches must have one for each rank, so these may leave them some.
        if 0 < size - taken < ranks <= size - ranks and not sampler.drop_last:
            taken = size - ranks
        share = self.left[taken * rank // ranks : taken * (rank + 1) // ranks]
        self.skip(taken, sampler, count * ranks)
        return share

    def skip(self, count: int, sampler: Any, least: int) -> None:
        """With `drop_last`, the epoch ends once fewer than `least` are left."""
        sampler.ran_out = len(self.left) - count < (least if sampler.drop_last else 1)
        self._left = None if sampler.ran_out else self.left[count:]

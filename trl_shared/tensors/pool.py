"""Gives a large sample the memory of an earlier one that nobody holds any more.

malloc would hand out other memory each time, which is cold in the cache, or has no pages yet. This
replaces a `sample(out=)`, in which a failed read would leave torn rows in the caller's batch.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trl_shared.tensors.allocators import Allocator, Recipe, Recipes, remember
from trl_shared.tensors.torch_private import (
    CAN_REUSE_MEMORY,
    empty_strided,
    reinterpret,
    use_counter,
)

_LEAST_BYTES, _MOST_BYTES = 128 << 10, 256 << 20
_SPARES = (
    3  # a loop holds one batch while it draws the next, and its autograd graph may hold another
)


class _Memory:
    def __init__(self, recipe: Recipe) -> None:
        self.base = empty_strided(*recipe)
        storage = self.base.untyped_storage()
        self.users = use_counter(storage)
        # Whoever holds the storage's Python object shows only in that object's own count.
        holders = partial(sys.getrefcount, storage)
        changes = storage.data_ptr, storage.nbytes, storage.is_shared, storage.resizable
        self._probes: list[Any] = [self.users, holders, *map(partial, changes)]
        self.kind = recipe, torch.is_inference_mode_enabled()
        self.idle = self.users()
        self.when_alone: list[Any] = []

    def state(self) -> list[Any]:
        """No bytecode runs between the probes, so no other thread does."""
        return list(map(partial.__call__, self._probes))


class Pool(Allocator):
    """For samples, which come again and again in one shape."""

    def __init__(self) -> None:
        self._columns: defaultdict[int, _ColumnPool] = defaultdict(_ColumnPool)
        self._makers: dict[Recipes, list[Callable[[], Tensor]]] = {}

    def makers(self, recipes: Recipes) -> list[Callable[[], Tensor]]:
        if (makers := self._makers.get(recipes)) is None:
            makers = [self._columns[column].maker(each) for column, each in enumerate(recipes)]
            remember(self._makers, recipes, makers)
        return makers

    def allocate(self, recipes: Recipes) -> list[Tensor]:
        return [make() for make in self.makers(recipes)]


class _ColumnPool:
    """Its tensors are ordinary ones, each the only one on its storage."""

    def __init__(self) -> None:
        self._spares: list[_Memory] = []

    def maker(self, recipe: Recipe) -> Callable[[], Tensor]:
        shape, _, dtype = recipe
        if CAN_REUSE_MEMORY and _LEAST_BYTES <= math.prod(shape) * dtype.itemsize <= _MOST_BYTES:
            return partial(self._new, recipe)
        self._spares = []
        return partial(empty_strided, *recipe)

    def _new(self, recipe: Recipe) -> Tensor:
        shape, strides, _ = recipe
        kind = recipe, torch.is_inference_mode_enabled()
        for memory in self._spares:
            if memory.users() == memory.idle and memory.kind == kind:
                # G2: taken first and checked after, so two threads cannot both have it.
                tensor = reinterpret(memory.base, shape, strides, 0)
                if memory.state() == memory.when_alone:
                    return tensor
        # Idle memory that did not suit never will. Losing a race here only forgets a spare.
        in_use = [old for old in self._spares if old.kind == kind and old.users() > old.idle]
        memory = _Memory(recipe)
        tensor = reinterpret(memory.base, shape, strides, 0)
        memory.when_alone = memory.state()
        self._spares = [*in_use, memory][-_SPARES:]
        return tensor

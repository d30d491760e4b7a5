"""Where new CPU tensors get their memory. Allocation is much of a small call's cost."""

import functools
import math
import operator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from trl_shared.ring.packed import packed_size
from trl_shared.tensors.torch_private import empty_strided

Shape = tuple[int, ...]
Recipe = tuple[Shape, Shape, torch.dtype]  # the arguments of `empty_strided`
Recipes = tuple[Recipe, ...]  # one for each column

_MOST_SHAPES = 16


def remember(cache: dict[Any, Any], shape: Any, value: Any) -> None:
    """Caches something for a batch's shape. A job has few, but slicing can make any number."""
    if len(cache) >= _MOST_SHAPES:
        cache.clear()
    cache[shape] = value


@functools.lru_cache(maxsize=256)
def recipe(shape: Shape, dtype: torch.dtype) -> Recipe:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return (*shape,), (*reversed(strides),), dtype


def new_tensor(shape: Shape, dtype: torch.dtype = torch.int64) -> Tensor:
    if len(shape) == 1:  # these come in too many sizes to remember
        return empty_strided((*shape,), (1,), dtype)
    return empty_strided(*recipe(shape, dtype))


def new_integers(count: int) -> Tensor:
    return empty_strided((count,), (1,), torch.int64)


def has_memory(tensor: Tensor) -> bool:
    """False if its storage was freed or cut short, or if it only wraps another tensor."""
    if not (size := tensor.numel()):
        return True
    if not tensor.is_contiguous():
        size = sum(map(operator.mul, tensor.shape, strides := tensor.stride())) - sum(strides) + 1
    try:
        needed = (tensor.storage_offset() + size) * tensor.itemsize
        return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= needed
    except RuntimeError:  # inside one of torch.func's transforms
        return False


class Allocator:
    """This one gives fresh memory. `Pool` and `Block` are the other kinds."""

    def allocate(self, recipes: Recipes) -> list[Tensor]:
        return list(starmap(empty_strided, recipes))


FRESH = Allocator()


class Block(Allocator):
    """One run of memory that the tensors of a batch are cut from, as far as there is room."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.used = 0
        self._storage = memory.untyped_storage()
        self._start, self._size = memory.data_ptr(), memory.numel()

    def allocate(self, recipes: Recipes) -> list[Tensor]:
        tensors = [self.new(dtype, shape) for shape, _, dtype in recipes]
        cut = [tensor for tensor in tensors if tensor is not None]
        return cut if len(cut) == len(recipes) else super().allocate(recipes)

    def new(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor | None:
        """None if it does not fit."""
        end = self.used + packed_size([math.prod(shape) * dtype.itemsize])
        if end > self._size:
            return None
        offset, self.used = self.used, end
        return self.at(offset, dtype, shape)

    def at(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """Not a view, so autograd and torch.save see separate tensors. Each keeps the block."""
        if not (size := math.prod(shape) * dtype.itemsize):  # it would share the next one's address
            return torch.empty(shape, dtype=dtype, device=self.memory.device)
        piece = self._storage[offset : offset + size]
        empty: Any = torch.empty(0, dtype=dtype, device=piece.device)
        tensor: Tensor = empty.set_(piece, 0, shape)
        return tensor

    def offset_of(self, tensor: Tensor) -> int | None:
        offset = tensor.data_ptr() - self._start
        return offset if 0 <= offset < self.used and tensor.is_contiguous() else None

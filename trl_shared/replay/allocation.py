"""New CPU tensors, as quickly as torch can make them: they are much of a small call's cost."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from trl_shared.replay._compat import empty_strided

Shape = tuple[int, ...]
Recipe = tuple[Shape, Shape, torch.dtype]  # the arguments of `empty_strided`

_MOST_SHAPES = 16


def keep(cache: dict[Any, Any], shape: Any, value: Any) -> None:
    """Remembers something for a batch's shape. A job has few, but slicing can make any number."""
    if len(cache) >= _MOST_SHAPES:
        cache.clear()
    cache[shape] = value


@functools.lru_cache(maxsize=256)
def recipe(shape: Shape, dtype: torch.dtype) -> Recipe:
    sizes = [max(size, 1) for size in shape]
    return (*shape,), tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))), dtype


def new_tensor(shape: Shape, dtype: torch.dtype = torch.int64) -> Tensor:
    return empty_strided(*recipe(shape, dtype))


def new_integers(count: int) -> Tensor:
    return empty_strided((count,), (1,), torch.int64)

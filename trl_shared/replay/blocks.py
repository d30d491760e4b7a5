"""One run of memory that the tensors of a batch are cut from."""

import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trl_shared.ring.packed import packed_size


class Block:
    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.used = 0
        self._storage = memory.untyped_storage()
        self._start, self._size = memory.data_ptr(), memory.numel()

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


# Where this thread's reads put their columns, as far as there is room.
current_block: ContextVar[Block | None] = ContextVar("current_block", default=None)

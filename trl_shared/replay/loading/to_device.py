"""Moves each batch to a device with one copy, from pinned memory and on a stream of its own.

Every batch gets a new block, which torch recycles only when its copy has ended. On the device,
each tensor is then copied into an allocation of its own: `record_stream` ignores a slice of a
storage, and `torch.save` refuses views that differ in dtype.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from trl_shared._native import core
from trl_shared.replay.engine.engine import ThreadState
from trl_shared.replay.loading import leaves
from trl_shared.replay.loading.prefetch import Handover
from trl_shared.ring.packed import packed_size
from trl_shared.rows.tensordict_private import tree_map
from trl_shared.tensors.allocators import Block
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU

# Those whose streams we know. Tests add the CPU, to run this code where there is no GPU.
BLOCK_DEVICES = {"cuda"}


class Upload:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self.does_nothing = device.type == "cpu" and "cpu" not in BLOCK_DEVICES
        # This names the device's number, for which another thread would have another default.
        self._device = torch.empty(0, device=device).device
        self._stream = torch.cuda.Stream(self._device) if self._is_cuda else None
        self._size = 0  # of the last batch
        self._cuda_index = self._device.index if self._is_cuda else None
        if not self._is_cuda and torch.cuda.is_initialized():  # a transform may use the GPU
            self._cuda_index = torch.cuda.current_device()

    def set_thread_device(self) -> None:
        """A new thread starts on GPU 0, where every rank's would then make a context."""
        if self._cuda_index is not None:
            torch.cuda.set_device(self._cuda_index)

    def each(self, batches: Iterator[Any], thread: ThreadState) -> Iterator[Handover]:
        """The draws that go by `thread` gather their rows straight into the block."""
        if self._device.type not in BLOCK_DEVICES:
            yield from (partial(self._moved, batch) for batch in batches)
            return
        while True:
            try:
                block = thread.allocator = self._new_block()
                batch = next(batches)
            except StopIteration:
                return
            finally:
                thread.allocator = None
            yield self._send(batch, block)

    def _new_block(self) -> Block:
        if not self._is_cuda:
            return Block(torch.empty(self._size, dtype=torch.uint8, device=CPU))
        with torch.cuda.device(self._device):  # pinning makes a context on the current device
            return Block(torch.empty(self._size, dtype=torch.uint8, device=CPU, pin_memory=True))

    def _send(self, batch: Any, block: Block) -> Handover:
        tensors: list[Tensor] = []
        others: list[Any] = []

        def sort(value: Any) -> Any:
            (tensors if leaves.is_plain(value) else others).append(value)
            return value

        _mapped(batch, sort, None)
        self._size = packed_size([tensor.nbytes for tensor in tensors])
        while (offsets := _place(tensors, block)) is None:
            block = self._new_block()

        if self._stream is not None and others:  # a transform's kernels may still be making them
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            moved = [*self._copy(block, tensors, offsets), *map(self._move, others)]
        by_id = dict(zip(map(id, tensors + others), moved, strict=True))
        batch = _mapped(batch, lambda value: by_id[id(value)], self._device)
        if self._stream is None:
            return lambda: batch
        copied, on_device = self._stream.record_event(), _tensors_in(moved)

        def hand_over() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in on_device:
                tensor.record_stream(stream)
            return batch

        return hand_over

    def _copy(self, block: Block, tensors: list[Tensor], offsets: list[int]) -> list[Tensor]:
        places = [(offset, t.dtype, t.shape) for offset, t in zip(offsets, tensors, strict=True)]
        if not self._is_cuda:
            return [block.at(*place) for place in places]
        uploaded = Block(block.memory.to(self._device, non_blocking=True))
        return [uploaded.at(*place).clone() for place in places]

    def _moved(self, batch: Any) -> Any:
        is_there = type(batch) is TensorDict and batch.device == self._device
        return batch if is_there else _mapped(batch, self._move, self._device)

    def _move(self, value: Any) -> Any:
        is_movable = isinstance(value, Tensor) or is_tensor_collection(value)
        return value.to(self._device) if is_movable else value


def _place(tensors: list[Tensor], block: Block) -> list[int] | None:
    """Each one's offset, after copying in those that are elsewhere. None if they do not fit."""
    offsets = []
    for tensor in tensors:
        if (offset := block.offset_of(tensor)) is None:
            offset, source = block.used, on_one_thread(tensor.contiguous)
            if (target := block.new(source.dtype, source.shape)) is None:
                return None
            core.view(target.data_ptr(), target.nbytes)[:] = core.view(
                source.data_ptr(), source.nbytes
            )
        offsets.append(offset)
    return offsets


def _tensors_in(values: list[Any]) -> list[Tensor]:
    found = [value for value in values if isinstance(value, Tensor)]
    for value in values:
        if is_tensor_collection(value) and not is_non_tensor(value):
            value.apply(found.append, filter_empty=True)
    return found


def _mapped(batch: Any, change: Callable[[Any], Any], device: torch.device | None) -> Any:
    return tree_map(
        lambda part: leaves.mapped(part, change, device), batch, is_leaf=is_tensor_collection
    )

"""Moves each batch to a device with one copy, from pinned memory and on a stream of its own.

Every batch gets new blocks. torch's allocators recycle a pinned one only when its copy has ended,
and a device's only when its tensors are gone and the work queued on them has ended.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from torch import Tensor

from trl_shared._native import core
from trl_shared._threads import on_one_thread
from trl_shared.replay import _compat
from trl_shared.replay._compat import CPU
from trl_shared.replay.blocks import Block, current_block
from trl_shared.replay.loading import leaves
from trl_shared.ring.packed import packed_size

Claim = Callable[[], Any]  # returns a batch, made safe to use on the caller's stream


class Upload:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        # This names the device's number, for which another thread would have another default.
        self._device = torch.empty(0, device=device).device
        self._stream = torch.cuda.Stream(self._device) if self._is_cuda else None
        self._size = 0  # of the last batch

    def each(self, batches: Iterator[Any], gathers_in_place: bool) -> Iterator[Claim]:
        if self._device.type not in ("cpu", "cuda"):  # whose streams we know nothing of
            yield from (partial(_mapped, batch, self._move, self._device) for batch in batches)
            return
        while True:
            block = self._new_block()
            token = current_block.set(block if gathers_in_place else None)
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                current_block.reset(token)
            yield self._send(batch, block)

    def _new_block(self) -> Block:
        return Block(
            torch.empty(self._size, dtype=torch.uint8, device=CPU, pin_memory=self._is_cuda)
        )

    def _send(self, batch: Any, block: Block) -> Claim:
        values: list[Any] = []
        _mapped(batch, lambda value: values.append(value) or value, None)  # type: ignore[func-returns-value]
        tensors = [*filter(leaves.is_plain, values)]
        self._size = packed_size([tensor.nbytes for tensor in tensors])
        while (offsets := _place(tensors, block)) is None:
            block = self._new_block()

        places = dict(zip(map(id, tensors), offsets, strict=True))
        copied = None
        if self._stream is None:
            there = Block(block.memory.to(self._device))
        else:
            with torch.cuda.stream(self._stream):
                there = Block(block.memory.to(self._device, non_blocking=True))
                copied = self._stream.record_event()

        def move(value: Any) -> Any:
            offset = places.get(id(value))
            return value if offset is None else there.at(offset, value.dtype, value.shape)

        moved = _mapped(batch, move, self._device)

        def claim() -> Any:
            if copied is not None:
                stream = torch.cuda.current_stream(self._device)
                stream.wait_event(copied)
                there.memory.record_stream(stream)
            return moved if len(tensors) == len(values) else _mapped(moved, self._move, None)

        return claim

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


def _mapped(batch: Any, change: Callable[[Any], Any], device: torch.device | None) -> Any:
    def change_part(part: Any) -> Any:
        return leaves.mapped(part, change, device) if type(part) is TensorDict else change(part)

    if type(batch) is TensorDict:
        return change_part(batch)
    return _compat.tree_map(change_part, batch, is_leaf=is_tensor_collection)

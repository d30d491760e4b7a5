"""Hands a batch from a DataLoader worker to its parent as one block of shared memory.

torch would make, map and pass a file for each tensor of each batch. Here the worker writes to a
file in memory that it uses again and again. The parent copies the tensors out and marks it free.
"""

import itertools
import os
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_shared._native import core
from trl_shared.replay.loading.leaves import is_plain, mapped
from trl_shared.rows.tensordict_private import entries, like
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU

_FREE = bytes(8)  # a block starts with this, or with the number of the batch that it holds

_blocks: list[IO[bytes]] = []
_numbers = itertools.count(1)
os.register_at_fork(after_in_child=_blocks.clear)


class SharedBatch(TensorDict):
    """A batch until it is sent, so a `collate_fn` can change it. It arrives as a TensorDict."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (_plain(self),)


class _Stub(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def as_shared_batch(batch: Any) -> Any:
    if type(batch) is TensorDict:
        batch.__class__ = SharedBatch
    return batch


def _plain(batch: SharedBatch) -> Any:
    return like(batch, dict(entries(batch)), None)


def _send(batch: SharedBatch) -> tuple[Any, ...]:
    tensors: list[Tensor] = []

    def take(value: Any) -> Any:
        if not is_plain(value):
            return value
        tensors.append(value if value.is_contiguous() else on_one_thread(value.contiguous))
        return _Stub(value.dtype, (*value.shape,))

    outline, block, number = (
        mapped(_plain(batch), take),
        _free_block(),
        next(_numbers).to_bytes(8, "big"),
    )
    block.seek(0)
    block.writelines([number, *map(_memory_of, tensors)])
    block.flush()
    return _receive, (f"/proc/{os.getpid()}/fd/{block.fileno()}", number, outline)


def _receive(path: str, number: bytes, outline: Any) -> Any:
    with open(path, "r+b") as block:
        if block.read(len(number)) != number:
            raise FileNotFoundError("this batch's worker has ended, or it was received before")

        def fill(place: Any) -> Any:
            if type(place) is not _Stub:
                return place
            tensor = torch.empty(place.shape, dtype=place.dtype, device=CPU)
            block.readinto(_memory_of(tensor))
            return tensor

        batch = mapped(outline, fill)
        os.pwrite(block.fileno(), _FREE, 0)
    return batch


def _free_block() -> IO[bytes]:
    """There are only as many as the loader has asked for ahead."""
    for block in _blocks:
        if os.pread(block.fileno(), len(_FREE), 0) == _FREE:
            return block
    _blocks.append(open(core.memory_file("trl_shared batch"), "wb"))  # noqa: SIM115
    return _blocks[-1]


def _memory_of(tensor: Tensor) -> memoryview:
    return core.view(tensor.data_ptr(), tensor.nbytes)


def _itself(value: Any) -> Any:
    return value


ForkingPickler.register(SharedBatch, _send)

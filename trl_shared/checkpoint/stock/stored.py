"""A stock storage's rows by slot, whichever way they were saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from torch import Tensor

from trl_shared.rows.backend import TORCH, as_bits
from trl_shared.rows.tensordict_private import tree_map

USE_TORCHRL = "load it with TorchRL, and extend() a shared buffer with the rows that you need"


class Unsupported(ValueError):
    """The checkpoint is whole, but cannot be loaded here."""


def rows_error(cause: object) -> Unsupported:
    return Unsupported(
        f"a shared buffer cannot hold this checkpoint's rows ({cause}); {USE_TORCHRL}"
    )


def ensemble_error() -> Unsupported:
    return Unsupported(
        "this checkpoint holds an ensemble of storages, and a buffer holds one; load each member, "
        "which is under its number in the checkpoint's storage, into a buffer of its own"
    )


class Stored(ABC):
    """It includes the slots that were never written."""

    shape: tuple[int, ...]  # the dimensions that a storage's `ndim` may cover
    length: int  # the storage's `len`, which counts transitions
    # The next two are known if the storage's own files tell them.
    rows: int | None = None
    cursor: int | None = None
    has_batch_size = True  # False if `shape` is only that of a tensor
    is_dense = True  # False if one row says nothing of the others' shapes

    @abstractmethod
    def take(self, slots: Tensor) -> Any:
        """Those rows, as a batch."""

    def head(self, count: int) -> Any:
        """The first slots, with no copy if they can be had in place."""
        return self.take(torch.arange(count, device="cpu"))


class Tensors(Stored):
    """A TensorDict, a tensorclass, a tensor or a pytree of tensors."""

    def __init__(self, data: Any, length: int) -> None:
        self.data, self.length = data, length
        self.has_batch_size = is_tensor_collection(data)
        if self.has_batch_size:
            parts = list(_parts(data))
            if any(isinstance(part, Tensor) and part.is_nested for part in parts):
                raise rows_error("they are ragged, as they hold a nested tensor")
            self.shape = tuple(data.shape)
            self.is_dense = not any(isinstance(part, LazyStackedTensorDict) for part in parts)
            return
        shapes: list[tuple[int, ...]] = []
        tree_map(lambda tensor: shapes.append(tuple(tensor.shape)), data)
        self.shape = shapes[0]
        while any(shape[: len(self.shape)] != self.shape for shape in shapes):
            self.shape = self.shape[:-1]

    def take(self, slots: Tensor) -> Any:
        if self.has_batch_size:
            return self.data[slots]
        return tree_map(lambda tensor: gather(tensor, slots), self.data)

    def head(self, count: int) -> Any:
        if self.has_batch_size:
            return self.data[:count]
        return tree_map(lambda tensor: tensor[:count], self.data)


class Listed(Stored):
    """One item for each row, which `decode` makes into that row when it is needed."""

    is_dense = False

    def __init__(self, items: Sequence[Any], decode: Callable[[Any], Any]) -> None:
        self.shape, self.length = (len(items),), len(items)
        self._items, self._decode = items, decode

    def take(self, slots: Tensor) -> Any:
        return [self._decode(self._items[slot]) for slot in slots.tolist()]


def no_rows() -> Stored:
    return Listed([], lambda row: row)


def gather(tensor: Tensor, index: Tensor) -> Tensor:
    return as_bits(tensor)[index].view(tensor.dtype)


def _parts(data: Any) -> Iterator[Any]:
    """Its tensors and its lazy stacks."""
    if isinstance(data, LazyStackedTensorDict) and TORCH.is_keyed(data):
        yield data
    elif TORCH.is_keyed(data):
        for value in data.values():
            yield from _parts(value)
    elif isinstance(data, Tensor):
        yield data

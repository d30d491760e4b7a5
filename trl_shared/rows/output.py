"""The tensors that a sampler's index draws into."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_shared.ring.blobs import Blobs
from trl_shared.ring.packed import Bytes, packed_size
from trl_shared.ring.sampler_index import Output, SamplerParams
from trl_shared.rows.layout import TensorLayout
from trl_shared.tensors.allocators import Allocator, Shape, new_integers, new_tensor
from trl_shared.tensors.torch_private import CPU

# A tensor's dtype, shape, elements and offset; None for an output that was not asked for.
_Piece = tuple[torch.dtype, Shape, int, int] | None


class Drawn(NamedTuple):
    """Transitions from an index, in the shape that was asked for."""

    tensors: list[Tensor]
    cells: Tensor
    generations: Tensor
    weights: Tensor | None
    lengths: Tensor | None  # of the slices, unless all are whole


class TensorOutput(Output):
    def __init__(
        self,
        layout: TensorLayout,
        shape: Shape,
        params: SamplerParams,
        dtype: torch.dtype | None,
        allocator: Allocator,
    ) -> None:
        """`shape` holds whole slices of `params.length`. `dtype` is that of the weights."""
        self._layout, self._shape, self._dtype, self._allocator = layout, shape, dtype, allocator
        self.schema = layout.schema
        self.slices = math.prod(shape) // params.length
        self.weight_bytes, self.blobs = dtype.itemsize if dtype else 0, Blobs()
        self.has_lengths = not params.strict or bool(params.left or params.right)
        self._tensors: list[Any] = []  # in the order of the addresses

    def allocate(self) -> list[int]:
        if not self._tensors:
            shape, dtype = self._shape, self._dtype
            self._tensors = [
                *self._allocator.allocate(self._layout.recipes(shape, True)),
                new_tensor(shape),
                new_tensor(shape),
                dtype and new_tensor(shape, dtype),
                new_integers(self.slices) if self.has_lengths else None,
            ]
        return [0 if tensor is None else tensor.data_ptr() for tensor in self._tensors]

    def adopt(self, data: Bytes, slices: int) -> bool:
        """Each tensor gets a storage of its own on the reply's memory."""
        if (layout := self._layout).schema.coded:
            return False
        shape = self._shape if slices == self.slices else (slices,)
        pieces, size = _plan(layout, shape, self._dtype, slices * self.has_lengths)
        if data.size != size:
            raise ValueError(
                f"the server sent {data.size} bytes for a batch of {size}; "
                "run the same trl_shared on both sides"
            )
        # A transport aligns to 8 bytes, and one dtype needs 16.
        data = (
            data if data.flags.writeable and torch.complex128 not in layout.dtypes else data.copy()
        )
        self._tensors = [piece and _view(data, *piece) for piece in pieces]
        return True

    def drawn(self, slices: int) -> Drawn:
        """Only a queue's last batch has fewer slices than were asked for."""
        *tensors, cells, generations, weights, lengths = self._tensors
        if slices < self.slices:
            *tensors, cells, generations = (
                part[:slices] for part in (*tensors, cells, generations)
            )
        return Drawn(self._layout.decode(tensors, self.blobs), cells, generations, weights, lengths)


def _view(data: Bytes, dtype: torch.dtype, shape: tuple[int, ...], count: int, offset: int) -> Any:
    if not count:
        return torch.empty(shape, dtype=dtype, device=CPU)
    flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(*shape)


@functools.lru_cache(maxsize=16)
def _plan(
    layout: TensorLayout, shape: tuple[int, ...], dtype: torch.dtype | None, lengths: int
) -> tuple[list[_Piece], int]:
    rests = (row[len(layout.lanes) :] for row in layout.shapes)
    outputs = [(kind, shape + rest) for kind, rest in zip(layout.dtypes, rests, strict=True)]
    outputs += [(torch.int64, shape)] * 2
    weights = (dtype, shape) if dtype else None
    pieces: list[_Piece] = []
    offset = 0
    for output in (*outputs, weights, (torch.int64, (lengths,)) if lengths else None):
        if not output:
            pieces.append(None)
            continue
        kind, dims = output
        pieces.append((kind, dims, math.prod(dims), offset))
        offset += packed_size([math.prod(dims) * kind.itemsize])
    return pieces, offset

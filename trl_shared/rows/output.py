"""The tensors that a sampler's index draws into."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.sampler_index import Output, SamplerParams
from trl_shared.ring.schema import Schema
from trl_shared.rows.fast_paths import DRAW_TOOLS
from trl_shared.rows.layout import TensorLayout
from trl_shared.tensors.allocators import Allocator, Shape, new_integers, new_tensor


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

    def drawn(self, slices: int) -> Drawn:
        """Only a queue's last batch has fewer slices than were asked for."""
        *tensors, cells, generations, weights, lengths = self._tensors
        if slices < self.slices:
            *tensors, cells, generations = (
                part[:slices] for part in (*tensors, cells, generations)
            )
        return Drawn(self._layout.decode(tensors, self.blobs), cells, generations, weights, lengths)


class TemplateOutput(Output):
    """The usual batch, already in its container and with its labels."""

    has_lengths = False

    def __init__(self, schema: Schema, template: Any, weights: Tensor | None = None) -> None:
        self.schema, self.blobs = schema.as_of(template[1]), Blobs()
        self.weight_bytes = 0 if weights is None else weights.itemsize
        self._weights = 0 if weights is None else weights.data_ptr()
        self.batch, self._template, self._addresses = None, template, list[int]()

    def allocate(self) -> list[int]:
        if not self._addresses:
            self.batch, addresses = core.new_batch(DRAW_TOOLS, self._template)
            self._addresses = [*addresses, self._weights, 0]
        return self._addresses

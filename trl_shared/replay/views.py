"""Tensors on the packed bytes of a draw that came over the network, with no copy."""

import functools
import math
from typing import Any

import torch

from trl_shared.replay._compat import CPU
from trl_shared.replay.layout import Layout
from trl_shared.ring.packed import Bytes, packed_size

# A tensor's dtype, shape, elements and offset; None for an output that was not asked for.
_Piece = tuple[torch.dtype, tuple[int, ...], int, int] | None


def on(
    data: Bytes, layout: Layout, shape: tuple[int, ...], dtype: torch.dtype | None, lengths: int
) -> list[Any]:
    """The outputs in the order of `draws.addresses_in`, each with a storage of its own."""
    pieces, size = _plan(layout, shape, dtype, lengths)
    if data.size != size:
        raise ValueError(
            f"the server sent {data.size} bytes for a batch of {size}; "
            "run the same trl_shared on both sides"
        )
    # A transport aligns to 8 bytes, and one dtype needs 16.
    data = data if data.flags.writeable and torch.complex128 not in layout.dtypes else data.copy()
    return [piece and _view(data, *piece) for piece in pieces]


def _view(data: Bytes, dtype: torch.dtype, shape: tuple[int, ...], count: int, offset: int) -> Any:
    if not count:
        return torch.empty(shape, dtype=dtype, device=CPU)
    flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(*shape)


@functools.lru_cache(maxsize=16)
def _plan(
    layout: Layout, shape: tuple[int, ...], dtype: torch.dtype | None, lengths: int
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

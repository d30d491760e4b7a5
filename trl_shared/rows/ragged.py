"""The forms in which a read gives ragged columns."""

import functools
import math
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.values.ragged import VARIES, Gatherer, Ragged
from trl_shared.rows.backend import TORCH
from trl_shared.tensors.torch_private import CPU, new_jagged

STACK, PADDED, JAGGED = "stack", "padded", "jagged"
LENGTHS = "lengths"


class RaggedForm(NamedTuple):
    kind: str = STACK
    is_left: bool = False
    value: Any = 0
    values: tuple[tuple[Key, Any], ...] = ()  # for these keys, and those under them

    @classmethod
    def checked(cls, ragged_as: Any, side: Any, value: Any) -> "RaggedForm":
        if ragged_as not in (STACK, PADDED, JAGGED):
            raise ValueError(f'ragged_as must be "stack", "padded" or "jagged", not {ragged_as!r}')
        if side not in ("left", "right"):
            raise ValueError(f'padding_side must be "left" or "right", not {side!r}')
        given = value.items() if isinstance(value, Mapping) else [((), value)]
        values = {as_key(key) or (): _number(number) for key, number in given}
        return cls(ragged_as, side == "left", values.pop((), 0), tuple(sorted(values.items())))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def padding(self, key: Key, dtype: torch.dtype) -> Tensor:
        own = [value for outer, value in self.values if key[: len(outer)] == outer]
        # A token's id is meant for the tokens. In a mask it would mark the padding as real.
        is_meant = own or dtype is not torch.bool or self.value == 1
        return _padding(own[-1] if own else self.value if is_meant else False, dtype, key)


AS_STACK, AS_PADDED = RaggedForm(), RaggedForm(PADDED)


def _number(value: Any) -> Any:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Number):
        raise TypeError(f"padding_value must be a number, or a dict of them by key, not {value!r}")
    return number


def _padding(value: Any, dtype: torch.dtype, key: Key) -> Tensor:
    try:
        return TORCH.conform(TORCH.narrowed(TORCH.as_array(value, key), dtype), dtype, (), key, ())  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        raise ValueError(
            f"{describe(key)} is {dtype}, which cannot be padded with {value!r}; pass "
            "padding_value as a dict by key"
        ) from None


def as_lists(values: Ragged) -> Any:
    """A tensor for each place, in nested lists."""
    flat, offsets = (gatherer := Gatherer(TORCH, values)).packed()
    tensors = flat.split_with_sizes(np.diff(offsets.numpy()).tolist())
    if (rank := len(gatherer.largest)) > 1:
        tensors = map(Tensor.view, tensors, gatherer.shapes.view(-1, rank).tolist())
    return np.fromiter(tensors, object, len(offsets) - 1).reshape(values.shape).tolist()


def as_padded(values: Ragged, key: Key, form: RaggedForm) -> tuple[Tensor, Tensor]:
    """And the lengths."""
    gatherer, (dtype, usual) = Gatherer(TORCH, values), values.kind
    padded = gatherer.padded(form.is_left, form.padding(key, dtype))
    # The first write may have had one shape only, and so may these rows.
    is_unusual = any(gatherer.largest) and tuple(gatherer.largest[1:]) != usual[1:]
    if len(usual) == 1 or gatherer.differing > 1 or is_unusual or VARIES in usual[1:]:
        return padded, gatherer.shapes
    return padded, torch.from_numpy(gatherer.shapes.numpy()[..., 0].copy())


def as_jagged(values: Ragged, key: Key, known: dict[bytes, Tensor]) -> Any:
    """Columns of equal lengths get the same `known` offsets, so that torch can combine them."""
    if not values.ndim:
        return as_lists(values)
    gatherer = Gatherer(TORCH, values)
    if (count := gatherer.differing.bit_count()) > 1 or values.ndim > 1:
        raise ValueError(
            f"a jagged tensor has one batch dimension and one that varies, but {describe(key)} has "
            f'{values.ndim} and {count or 1}; use ragged_as="padded" or "stack"'
        )
    (tensor, offsets), dim = gatherer.concatenated(), gatherer.dim
    shared = known.setdefault(core.view(offsets.data_ptr(), offsets.nbytes).tobytes(), offsets)
    return new_jagged(tensor, shared, 1 + dim, gatherer.shortest, gatherer.largest[dim])


def lengths_of(values: Any) -> Any:
    """Of each transition's value in a column: its first size, or the number that it is.

    Integers are tokens in any shape, such as a tokenizer's `[1, length]`, so all of them count.
    """
    if isinstance(values, Ragged):
        if (shapes := Gatherer(TORCH, values).shapes.numpy()).ndim == values.ndim:
            return shapes
        return shapes[..., 0] if values.kind.dtype.is_floating_point else shapes.prod(-1)
    if values.ndim > 1 and (size := values.shape[1:].numel()) > 1:
        return np.full(len(values), values.shape[1] if values.is_floating_point() else size)
    return values.reshape(-1).to(CPU, torch.int64).numpy()


def reduced(values: Any, count: int, reduction: Any) -> Any:
    """One float64 for each of `count` transitions, by a NumPy ufunc; NaN if it has no element."""
    if isinstance(values, Ragged):
        flat, offsets = Gatherer(TORCH, values).packed()
        sizes = np.diff(offsets.numpy()).reshape(count, math.prod(values.shape[1:])).sum(1)
    else:
        flat, sizes = values.reshape(-1), np.full(count, values.numel() // max(1, count))
    found, has_any = np.full(count, np.nan), sizes > 0
    found[has_any] = reduction.reduceat(flat.double().numpy(), (sizes.cumsum() - sizes)[has_any])
    return found, sizes

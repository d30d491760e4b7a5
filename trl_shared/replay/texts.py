"""Strings, bytes and other JSON-like values, in a form that indexes and stacks as a tensor does."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import is_non_tensor
from torch import Tensor

from trl_shared.replay._compat import CPU

_MAX_DEPTH = 64
_SCALARS = type(None), bool, int, float, str


class Texts:
    """Encoded values, with the methods of a tensor that reads and edits use."""

    dtype = torch.int64

    def __init__(self, values: list[bytes], places: Tensor) -> None:
        self._values, self._places = values, places

    @classmethod
    def of(cls, values: list[bytes], shape: Sequence[int]) -> "Texts":
        return cls(values, torch.from_numpy(np.arange(len(values)).reshape(shape)))

    @property
    def shape(self) -> torch.Size:
        return self._places.shape

    @property
    def ndim(self) -> int:
        return self._places.ndim

    def __len__(self) -> int:
        return len(self._places)

    def flat(self) -> list[bytes]:
        return [self._values[place] for place in self._places.numpy().ravel().tolist()]

    def reshape(self, *shape: Any) -> "Texts":
        return Texts(self._values, self._places.reshape(*shape))

    def transpose(self, one: int, other: int) -> "Texts":
        return Texts(self._values, self._places.transpose(one, other))

    def is_contiguous(self) -> bool:
        return True

    def contiguous(self) -> "Texts":
        return self

    def view(self, dtype: torch.dtype) -> "Texts":
        return self

    def __getitem__(self, index: Any) -> "Texts":
        return Texts(self._values, self._places[index])

    def __setitem__(self, index: Any, other: "Texts") -> None:
        self._places[index] = other._places + len(self._values)
        self._values += other._values

    def as_array(self) -> Any:
        """A NumPy array of objects, or with no dimensions the one value."""
        array = np.fromiter(map(_decoded, values := self.flat()), object, len(values))
        return array.reshape(self.shape)[()]

    def as_non_tensor(self) -> Any:
        def nested(values: Any, ndim: int) -> Any:
            if not ndim:
                return NonTensorData(values, batch_size=[], device=CPU)
            return NonTensorStack(*(nested(item, ndim - 1) for item in values), stack_dim=0)

        if self.shape == (0,):
            return NonTensorStack(stack_dim=0, device=CPU)
        if not self.shape.numel():
            return NonTensorData(None, batch_size=self.shape, device=CPU)
        return nested(self.as_array(), self.ndim)


def is_text(value: Any) -> bool:
    """For a first write. A list of strings is one value, or a batch of them."""
    for _ in range(_MAX_DEPTH):
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.size:
            value = value.flat[0]
        elif isinstance(value, list) and value:
            value = value[0]
        else:
            break
    return isinstance(value, str | bytes) or bool(is_non_tensor(value))


def as_texts(value: Any, ndim: int, where: str) -> Texts:
    """The outer `ndim` levels of a list are dimensions. A non-tensor has its own batch size."""
    if isinstance(value, Texts):
        return value
    if is_non_tensor(value):
        if not value.batch_size.numel():
            return Texts.of([], value.batch_size)
        value, ndim = value.tolist(), value.ndim
    if not ndim or not isinstance(value, list | tuple | np.ndarray) or not _depth(value):
        return Texts.of([_encoded(value, where)], ())
    if ndim == 1 and set(map(type, value)) <= {str, bytes, dict, list}:
        return Texts.of([_encoded(item, where) for item in value], [len(value)])
    return stacked([as_texts(item, ndim - 1, where) for item in value], 0, where)


def _depth(value: Any) -> int:
    return value.ndim if isinstance(value, np.ndarray) else 1


def stacked(parts: list[Texts], dim: int, where: str) -> Texts:
    if len(shapes := {tuple(part.shape) for part in parts}) > 1:
        raise ValueError(f"{where} is ragged; pad its items to one shape, not {sorted(shapes)[:4]}")
    shape = len(parts), *next(iter(shapes), ())
    whole = Texts.of([value for part in parts for value in part.flat()], shape)
    return Texts(whole._values, whole._places.movedim(0, dim))


def _encoded(value: Any, where: str) -> bytes:
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return b"b" + value
    return b"j" + json.dumps(_plain(value, where, _MAX_DEPTH), separators=(",", ":")).encode()


def _plain(value: Any, where: str, depth: int) -> Any:
    """JSON would make a list of a tuple and a string of a key, in silence (G5)."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, _SCALARS):
        return value
    if depth and isinstance(value, list):
        return [_plain(item, where, depth - 1) for item in value]
    if depth and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, where, depth - 1) for key, item in value.items()}
    raise TypeError(
        f"{where} holds a {type(value).__name__} that is no plain value; use bytes alone, or "
        f"strings, numbers, None, lists and dicts with string keys, at most {_MAX_DEPTH} deep"
    )


def _decoded(data: bytes) -> Any:
    kind, rest = data[:1], data[1:]
    if kind == b"s":
        return rest.decode(errors="surrogatepass")
    return rest if kind == b"b" else json.loads(rest)

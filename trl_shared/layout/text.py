"""Strings, bytes and other JSON-like values, in a form that indexes as an array does."""

import json
from typing import Any

import numpy as np

from trl_shared.layout.keys import Key, describe

_MAX_DEPTH = 64
_SCALARS = type(None), bool, int, float, str


class Texts:
    """Encoded values, with the methods of an array that reads and edits use.

    `places` is an array of any backend, of indices into `values`.
    """

    def __init__(self, values: list[bytes], places: Any) -> None:
        self._values, self._places = values, places
        self.shape, self.ndim, self.dtype = places.shape, places.ndim, places.dtype

    def __len__(self) -> int:
        return len(self._places)

    def flat(self) -> list[bytes]:
        return [self._values[place] for place in np.asarray(self._places).ravel().tolist()]

    def reshape(self, *shape: Any) -> "Texts":
        return Texts(self._values, self._places.reshape(*shape))

    def swapaxes(self, one: int, other: int) -> "Texts":
        return Texts(self._values, self._places.swapaxes(one, other))

    def is_contiguous(self) -> bool:
        return True

    def contiguous(self) -> "Texts":
        return self

    def view(self, dtype: object) -> "Texts":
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


def first_value(value: Any) -> Any:
    for _ in range(_MAX_DEPTH):
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.size:
            value = value.flat[0]
        elif isinstance(value, list) and value:
            value = value[0]
        else:
            break
    return value


def encode(value: Any, key: Key) -> bytes:
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return b"b" + value
    return (
        b"j" + json.dumps(_plain(value, describe(key), _MAX_DEPTH), separators=(",", ":")).encode()
    )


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

"""How each kind of column turns its arrays into what a ring holds, and back."""

import difflib
import errno
import math
import warnings
from dataclasses import replace
from itertools import chain, starmap
from typing import Any

import numpy as np
from lz4 import block

from trl_shared.layout.keys import describe
from trl_shared.layout.tree import Leaf
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.growth import keys_of
from trl_shared.ring.schema import ADD, LZ4, TEXT, Column, Name, Schema, Settings, name_of_key


class Codec:
    """For a plain column, whose array's bytes are what the ring holds."""

    def __init__(self, leaf: Leaf, column: Column, lanes: tuple[int, ...], dtype: Any) -> None:
        self._leaf, self._column, self._lanes, self._dtype = leaf, column, lanes, dtype
        self._backend = leaf.backend

    def in_ring(self) -> tuple[Any, tuple[int, ...]]:
        """The dtype and the shape of one encoded row."""
        return self._dtype, self._column.shape

    def encode(self, array: Any, rows: int, blobs: Blobs) -> Any:
        return array

    def decode(self, encoded: Any, blobs: Blobs) -> Any:
        return encoded


class TextCodec(Codec):
    """An extent for each value."""

    def in_ring(self) -> tuple[Any, tuple[int, ...]]:
        return self._dtype, (*self._column.shape, 2)

    def encode(self, array: Any, rows: int, blobs: Blobs) -> Any:
        return self._backend.from_numpy(blobs.put(array.flat()))

    def decode(self, encoded: Any, blobs: Blobs) -> Any:
        return self._backend.texts(_values(encoded, blobs), encoded.shape[:-1])


class Lz4Codec(Codec):
    """An extent for each transition."""

    def in_ring(self) -> tuple[Any, tuple[int, ...]]:
        return self._backend.dtype_named("int64"), (*self._lanes, 2)

    def encode(self, array: Any, rows: int, blobs: Blobs) -> Any:
        values = (
            block.compress(step, store_size=False)
            for step in self._steps(array, rows * math.prod(self._lanes))
        )
        return self._backend.from_numpy(blobs.put(values))

    def decode(self, encoded: Any, blobs: Blobs) -> Any:
        values = _values(encoded, blobs)
        shape = *encoded.shape[:-1], *self._column.shape[len(self._lanes) :]
        array = self._backend.empty(shape, self._dtype)
        try:
            for step, value in zip(self._steps(array, len(values)), values, strict=True):
                step.data[:] = block.decompress(value, step.size) if value else bytes(step.size)
        except (block.LZ4BlockError, ValueError):
            what = describe(self._leaf.key)
            message = f"a compressed value of {what} is damaged; load a checkpoint, or empty()"
            raise OSError(errno.EBADMSG, message) from None
        return array

    def _steps(self, array: Any, count: int) -> packed.Bytes:
        width = self._column.width // math.prod(self._lanes)
        return packed.rows_at(self._backend.address(array), count, width)


CODECS: dict[str, type[Codec]] = {"": Codec, TEXT: TextCodec, LZ4: Lz4Codec}


def with_codecs(schema: Schema, settings: Settings, checks: bool = True) -> Schema:
    """The same rows, with the columns that `settings` names compressed, and no others."""
    names, widened = list(map(name_of_key, keys_of(schema))), {*chain(*schema.widened.items())}
    for wanted in settings.compress:
        if checks and not any(name[: len(wanted)] == wanted for name in names):
            _check_absent(wanted, names, settings)

    def coded(number: int, column: Column) -> Column:
        if column.codec == TEXT or number in widened:
            return column
        is_named = any(names[number][: len(wanted)] == wanted for wanted in settings.compress)
        return replace(column, codec=LZ4 * is_named, may_widen=column.may_widen and not is_named)

    return replace(schema, columns=tuple(starmap(coded, enumerate(schema.columns))))


def _check_absent(wanted: Name, names: list[Name], settings: Settings) -> None:
    """The key may come later, unless it looks like a misspelling of one that is there."""
    siblings = {
        name[len(wanted) - 1]
        for name in names
        if name[: len(wanted) - 1] == wanted[:-1] and len(name) >= len(wanted)
    }
    others = {name for name in siblings if (*wanted[:-1], name) not in settings.compress}
    message = (
        f"compress= names a key that the rows lack ({describe(wanted)}); list keys of the data, as "
        "in compress=['pixels', ('next', 'pixels')]"
    )
    if settings.new_keys != ADD:
        raise KeyError(message)
    if difflib.get_close_matches(wanted[-1], others, cutoff=0.8):
        warnings.warn(message, stacklevel=2)


def _values(encoded: Any, blobs: Blobs) -> list[bytes]:
    return blobs.values_of(np.asarray(encoded).reshape(-1, 2))

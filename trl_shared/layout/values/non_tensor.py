"""The bytes of one non-tensor value. docs/format.md describes them. Nothing is pickled (G9)."""

import base64
import errno
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trl_shared.layout.classes import UnknownClass
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values.casts import is_array_like
from trl_shared.layout.values.fields import named_fields

_MAX_DEPTH = 64
_SCALARS = type(None), bool, int, float, str
_ARRAY_KINDS = "biufcmMSU"


class _NeedsTags(Exception):
    """JSON would change this value, as it makes a list of a tuple and a string of a key (G5)."""


class ValueCodec:
    """This one knows NumPy and Python's containers. rows/value_codecs.py adds tensors."""

    def encode(self, value: Any, key: Key) -> bytes:
        if isinstance(value, str):
            return b"s" + value.encode(errors="surrogatepass")
        if isinstance(value, bytes | bytearray):
            return b"b" + value
        try:
            kind, plain = b"j", _plain(value, _MAX_DEPTH)
        except _NeedsTags:
            kind, plain = b"t", self._tagged(value, key, _MAX_DEPTH)
        return kind + json.dumps(plain, separators=(",", ":")).encode()

    def decode(self, data: bytes) -> Any:
        kind, rest = data[:1], data[1:]
        try:
            if kind == b"s":
                return rest.decode(errors="surrogatepass")
            if kind == b"t":
                return json.loads(rest, object_hook=lambda item: self._untagged(*item.popitem()))
            return rest if kind == b"b" else json.loads(rest or b"null")
        except UnknownClass:
            raise
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RuntimeError,
            SyntaxError,
            TypeError,
            ValueError,
        ):
            message = "a stored non-tensor value is damaged; load a checkpoint, or empty()"
            raise OSError(errno.EBADMSG, message) from None

    def _tagged(self, value: Any, key: Key, depth: int) -> Any:
        """Here every JSON object is a tag and its contents."""

        def each(items: Any) -> list[Any]:
            return [self._tagged(item, key, depth - 1) for item in items]

        if not depth:
            raise ValueError(f"{describe(key)} holds itself, or is over {_MAX_DEPTH} levels deep")
        if isinstance(value := _item(value), _SCALARS):
            return value
        if isinstance(value, list | tuple):
            return each(value) if isinstance(value, list) else {"tuple": each(value)}
        if isinstance(value, bytes | bytearray):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if (fields := value if isinstance(value, Mapping) else named_fields(value)) is not None:
            return {"dict": [each(pair) for pair in fields.items()]}
        if is_array_like(value) and not isinstance(value, np.ma.MaskedArray):
            if (array := np.asarray(value)).dtype.kind == "O":
                return {"objects": [array.shape, each(array.flat)]}
            if array.dtype.kind in _ARRAY_KINDS:
                return {"array": [array.dtype.str, array.shape, *each([array.tobytes()])]}
        raise TypeError(
            f"{describe(key)} holds a {type(value).__name__}, which only a pickle could store; use "
            "strings, bytes, numbers, None, arrays and tensors, in lists, tuples and dicts"
        )

    def _untagged(self, tag: str, contents: Any) -> Any:
        if tag == "objects":
            shape, items = contents
            return np.fromiter(items, object, len(items)).reshape(shape)
        if tag == "array":
            dtype, shape, data = contents
            return np.frombuffer(data, dtype).reshape(shape).copy()
        if tag == "complex":
            return complex(*contents)
        if tag == "bytes":
            return base64.b64decode(contents)
        return {"tuple": tuple, "dict": dict}[tag](contents)


def _item(value: Any) -> Any:
    is_number = isinstance(value, np.generic | np.ndarray) and not value.ndim
    return value.item() if is_number and value.dtype.kind in "biufcOSU" else value


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value := _item(value), _SCALARS):
        return value
    if depth and isinstance(value, list):
        return [_plain(item, depth - 1) for item in value]
    if depth and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    raise _NeedsTags

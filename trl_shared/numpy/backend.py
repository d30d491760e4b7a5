"""What NumPy needs besides its own to hold all that torch may have stored."""

from typing import Any

import numpy as np

from trl_shared.layout.keys import Key
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.non_tensor import ValueCodec

# torch and ml_dtypes, which JAX uses, have these under the same names.
SMALL_FLOATS = (
    "bfloat16",
    *(f"float8_{bits}" for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)


def _ml_dtypes(name: object) -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError(f"NumPy has no {name} of its own; pip install ml_dtypes") from None
    return ml_dtypes


class _Codec(ValueCodec):
    """A tensor comes back as an array, a TensorDict as a dict, and a lazy stack as a list."""

    def _untagged(self, tag: str, contents: Any) -> Any:
        if tag == "tensor":
            dtype, shape, bits = contents
            return bits.view(NUMPY.dtype_named(dtype)).reshape(shape)
        if tag == "class":
            _, fields, others = contents
            return fields if type(fields) is list else {**fields, **others}
        if tag in ("stack", "data"):
            return contents[0]
        return dict(contents[0]) if tag == "tensordict" else super()._untagged(tag, contents)


class NumpyBackend(Backend):
    values = containers = _Codec()

    def dtype_named(self, name: str) -> Any:
        if name in SMALL_FLOATS:
            return np.dtype(getattr(_ml_dtypes(name), name))
        dtype = super().dtype_named(name)
        # No process with torch could open a column of long doubles.
        is_shared = dtype is not None and dtype.kind in "biufc" and dtype.char not in "gG"
        return dtype if is_shared else None

    def as_array(self, value: Any, key: Key) -> Any:
        return casts.as_array(value, key, SMALL_FLOATS)

    def stack(self, values: Any, key: Key, dim: int = 0) -> Any:
        return np.moveaxis(self.as_array(list(values), key), 0, dim)

    def _widened(self, array: Any) -> Any:
        return array.astype(float) if array.dtype.name in SMALL_FLOATS else super()._widened(array)

    def _limits(self, dtype: Any) -> Any:
        if dtype.name in SMALL_FLOATS:
            return _ml_dtypes(dtype).finfo(dtype)
        return super()._limits(dtype)


NUMPY = NumpyBackend()

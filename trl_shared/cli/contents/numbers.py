"""From a column's bytes to numbers, and from numbers to their spread."""

from typing import Any

import numpy as np

from trl_shared.numpy.backend import NUMPY, SMALL_FLOATS
from trl_shared.ring.packed import Bytes


def as_numbers(data: Bytes, dtype: str) -> Any:
    """Flat and real: a complex number gives its magnitude. None if NumPy cannot read `dtype`."""
    data = data.reshape(-1)
    if dtype == "bfloat16":  # the upper half of a float32, so it needs no ml_dtypes
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    try:
        if (known := NUMPY.dtype_named(dtype)) is None:
            return None
    except ImportError:
        return None
    values = data.view(known)
    if dtype in SMALL_FLOATS:
        return values.astype(np.float32)
    return np.abs(values) if known.kind == "c" else values


class Tally:
    """The range and the mean of the finite values so far, and a count of the others."""

    def __init__(self) -> None:
        self._ends: list[Any] = []
        self._count = self._nans = self._infs = 0
        self._mean = 0.0

    def add(self, values: Any) -> None:
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            nans = int(np.isnan(values).sum())
            self._nans += nans
            self._infs += values.size - int(is_finite.sum()) - nans
            values = values[is_finite]
        if values.size:
            # Adding 0 makes integers of booleans.
            ends = [*self._ends, values.min().item() + 0, values.max().item() + 0]
            self._ends, self._count = [min(ends), max(ends)], self._count + values.size
            self._mean += (float(values.mean(dtype=float)) - self._mean) * values.size / self._count

    def result(self) -> dict[str, Any]:
        low, high, mean = (*self._ends, self._mean) if self._count else (None, None, None)
        return {"min": low, "max": high, "mean": mean, "nans": self._nans, "infs": self._infs}


def spread(values: Any) -> dict[str, Any] | None:
    """Of the finite values, if there are any."""
    if not (values := values[np.isfinite(values)]).size:
        return None
    median, high = np.percentile(values, [50, 99]).tolist()
    low, mean, most = values.min().item(), float(values.mean(dtype=float)), values.max().item()
    return {"min": low, "median": median, "mean": mean, "p99": high, "max": most}

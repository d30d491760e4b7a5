"""Checks the numbers that users and stored records give."""

import operator
from typing import Any


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Takes 1e6 too, as TorchRL's storages do."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= (number := operator.index(value)) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, not {value!r}")
    return number


def real_number(name: str, value: Any, low: float, high: float) -> float:
    """Takes NumPy's scalars and tensors of one element too."""
    if isinstance(value, bool | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= (number := float(value)) <= high:
        raise ValueError(f"{name} must be from {low:.3g} to {high:.3g}, not {value!r}")
    return number

"""Reads and writes the part of a checkpoint that belongs to the saver's handle."""

import io
import warnings
from typing import Any

import torch

EXPONENTS = "_alpha", "_beta", "_eps"


def parse(data: bytes) -> dict[str, Any]:
    state = dict(deserialize(data) or {}) if data else {}
    if state and not state.keys() & {"sampler_settings", "sampler", "exponents"}:
        state["sampler"] = "SharedSliceSampler", None  # of which release 0.1 saved nothing
    return state


def serialize(state: Any) -> torch.Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def deserialize(data: Any) -> Any:
    """G9: tensors and plain values alone. The rows matter more than the rest, so it only warns."""
    if isinstance(data, dict):  # of a state dict, which the caller has opened
        return data
    try:
        file = io.BytesIO(data if isinstance(data, bytes) else data.numpy().tobytes())
        return torch.load(file, "cpu", weights_only=True)
    except Exception:  # its unpickler raises whatever it meets
        warnings.warn(
            "the state of this checkpoint's sampler or transforms is more than tensors and plain "
            "values, and is left out; allow its classes with torch.serialization.add_safe_globals",
            stacklevel=2,
        )
        return None

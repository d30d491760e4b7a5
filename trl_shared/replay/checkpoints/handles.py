"""The part of a checkpoint that belongs to the handle: its sampler, generator and transforms."""

import io
import warnings
from typing import Any

import torch

from trl_shared.replay.checkpoints.samplers import describe_sampler
from trl_shared.replay.samplers.indexed import IndexedSampler
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler

EXPONENTS = "_alpha", "_beta", "_eps"


def state_of(buffer: Any) -> bytes:
    sampler, rng = buffer._sampler, buffer._rng
    state = {
        "batch_size": buffer._batch_size and int(buffer._batch_size),
        "rng": None if rng is None else rng.get_state(),
        "transform": _saved(buffer._transform.state_dict()),
        "sampler_settings": describe_sampler(sampler),
    }
    if isinstance(sampler, SharedPrioritizedSampler):
        state["exponents"] = [getattr(sampler, name) for name in EXPONENTS]
    elif not isinstance(sampler, IndexedSampler):
        state["sampler"] = type(sampler).__name__, _saved(sampler.state_dict())
    return _saved(state).numpy().tobytes()


def parsed(data: bytes) -> dict[str, Any]:
    state = dict(_loaded(data) or {}) if data else {}
    if state and not state.keys() & {"sampler_settings", "sampler", "exponents"}:
        state["sampler"] = "SharedSliceSampler", None  # of which release 0.1 saved nothing
    return state


def apply(buffer: Any, state: dict[str, Any]) -> None:
    sampler = buffer._sampler
    buffer._batch_size = state.get("batch_size") or buffer._batch_size
    if (rng := state.get("rng")) is not None:
        buffer.set_rng(torch.Generator().set_state(rng))
    if isinstance(sampler, SharedPrioritizedSampler) and "exponents" in state:
        sampler.alpha, sampler.beta, sampler._eps = state["exponents"]
    kind, saved = state.get("sampler", (None, None))
    if kind == type(sampler).__name__ and saved is not None and (found := _loaded(saved)):
        sampler.load_state_dict(found)
        buffer._epoch_restarts = buffer._rows.ring.state().restarts
    if "transform" in state and len(buffer._transform) and (found := _loaded(state["transform"])):
        try:
            buffer._transform.load_state_dict(found)
        except RuntimeError as error:  # the rows have been replaced, so it is too late to refuse
            warnings.warn(f"the checkpoint's transforms were other ones: {error}", stacklevel=2)


def _saved(state: Any) -> torch.Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _loaded(data: Any) -> Any:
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

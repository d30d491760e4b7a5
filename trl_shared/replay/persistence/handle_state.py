"""The part of a checkpoint that belongs to the handle: its sampler, generator and transforms."""

import warnings
from typing import Any

import torch
from torchrl.data.replay_buffers import StalenessAwareSampler

from trl_shared.checkpoint.handle_record import EXPONENTS, deserialize, serialize
from trl_shared.replay.persistence.sampler_state import describe_sampler
from trl_shared.replay.samplers.base import IndexedSampler
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler


def state_of(buffer: Any) -> bytes:
    sampler, rng = buffer._sampler, buffer._rng
    state = {
        "batch_size": buffer._batch_size and int(buffer._batch_size),
        "rng": None if rng is None else rng.get_state(),
        "transform": serialize(buffer._transform.state_dict()),
        "sampler_settings": describe_sampler(sampler),
    }
    if isinstance(sampler, SharedPrioritizedSampler):
        state["exponents"] = [getattr(sampler, name) for name in EXPONENTS]
    elif isinstance(sampler, StalenessAwareSampler) or not isinstance(sampler, IndexedSampler):
        state["sampler"] = type(sampler).__name__, serialize(sampler.state_dict())
    return serialize(state).numpy().tobytes()


def apply(buffer: Any, state: dict[str, Any]) -> None:
    sampler = buffer._sampler
    buffer._batch_size = state.get("batch_size") or buffer._batch_size
    if (rng := state.get("rng")) is not None:
        buffer.set_rng(torch.Generator().set_state(rng))
    if isinstance(sampler, SharedPrioritizedSampler) and "exponents" in state:
        sampler.alpha, sampler.beta, sampler._eps = state["exponents"]
    kind, saved = state.get("sampler", (None, None))
    if kind == type(sampler).__name__ and saved is not None and (found := deserialize(saved)):
        sampler.load_state_dict(found)
        buffer._trl_shared.epoch_restarts = buffer._storage._rows.store.counts().restarts
    if (
        "transform" in state
        and len(buffer._transform)
        and (found := deserialize(state["transform"]))
    ):
        try:
            buffer._transform.load_state_dict(found)
        except RuntimeError as error:  # the rows have been replaced, so it is too late to refuse
            warnings.warn(f"the checkpoint's transforms were other ones: {error}", stacklevel=2)

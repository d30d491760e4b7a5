"""Checks a buffer's sampler, writer and limit, and ties them to its rows."""

from dataclasses import asdict
from typing import Any

import torch
from torchrl.data import RandomSampler, SamplerWithoutReplacement

from trl_shared._native import core
from trl_shared.layout.priorities import PriorityKey
from trl_shared.replay.compat import unsupported
from trl_shared.replay.engine import generators
from trl_shared.replay.persistence import handle_state
from trl_shared.replay.samplers.base import IndexedSampler
from trl_shared.replay.samplers.epochs import World
from trl_shared.replay.samplers.keyed import KeyedSampler
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.samplers.stock import SHARED
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Settings

_OWN_SAMPLERS = (
    RandomSampler,
    *(cls for cls in SHARED.values() if not issubclass(cls, KeyedSampler)),
)


def join(buffer: Any, store: Store, sampler: Any, writer: Any = None) -> None:
    """Checks this handle's settings, then tells the store those that apply to all (G5)."""
    wanted, ranking = (
        _wanted_limit(buffer, store.settings),
        getattr(writer or buffer._writer, "ranking", None),
    )
    if ranking:
        limit = wanted or store.limit or NO_LIMIT
        wanted = Limit.checked(store.settings, **asdict(limit) | {"ranking": ranking})
    _check_world(buffer._storage._world, sampler)
    limit = wanted or store.limit or NO_LIMIT
    if limit != NO_LIMIT and (limit.queue_size or not store.readonly):
        if buffer._prefetch:
            raise ValueError(f"prefetch would take batches ahead of {limit}; leave it out")
        if limit.queue_size:
            unsupported.check_queue_sampler(sampler)
        if len(store.rings) > 1 and type(sampler) not in _OWN_SAMPLERS:
            raise ValueError(
                f"shards with {limit} cannot count what a {type(sampler).__name__} reads; use "
                "RandomSampler or one of the shared samplers"
            )
        limit.check_usual_sample(buffer._batch_size or 1)
    if wanted:
        store.require_limit(wanted)
    # This tells the other processes, which need no sampler.
    if isinstance(sampler, KeyedSampler if limit.queue_size else SharedPrioritizedSampler):
        store.count(core.PRIORITIZED, 1)


def _check_world(world: World, sampler: Any) -> None:
    is_own = type(sampler).sample in (SamplerWithoutReplacement.sample, IndexedSampler.sample)
    if world.size > 1 and isinstance(sampler, SamplerWithoutReplacement) and not is_own:
        raise TypeError(
            f"{type(sampler).__name__} has a sample() of its own, so its epochs cannot be divided "
            "among ranks; use SamplerWithoutReplacement, or leave rank and world_size out"
        )


def _wanted_limit(buffer: Any, settings: Settings) -> Limit | None:
    """None to go by whichever limit the storage has."""
    wanted, uses = buffer._trl_shared.rate, buffer._consume_after_n_samples
    if uses is None and all(value is None for value in wanted):
        return None
    return Limit.checked(settings, *wanted, uses is not None, uses or 1)  # type: ignore[call-arg]


def resume(buffer: Any) -> None:
    """The state that a run changes comes from the checkpoint, and settings from the script."""
    state, buffer._storage._resumed = buffer._storage._resumed, None
    if state:
        kept = "exponents", "batch_size" * (buffer._batch_size is not None)
        handle_state.apply(buffer, {key: value for key, value in state.items() if key not in kept})


def bind(buffer: Any, generator: torch.Generator | None) -> None:
    """Whatever gives the buffer a generator, a sampler or a storage comes through here."""
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    buffer._rng = generator
    # Processes often have the same global seed, so only the buffer's maker draws from it.
    if generator is None and not rows.store.is_creator:
        generator = generators.distinct(rows.store, torch.initial_seed())
    buffer._storage._generator = sampler._rng = buffer._writer._rng = generator
    engine.own_seed = "" if generator is None else str(generator.initial_seed())
    engine.is_prioritized = isinstance(sampler, SharedPrioritizedSampler)
    engine.has_own_sampler = type(sampler) in _OWN_SAMPLERS
    if isinstance(sampler, IndexedSampler):
        sampler._bind(rows)
        sampler._world = buffer._storage._world


def priority_key(buffer: Any, is_used: bool = True) -> PriorityKey | None:
    if not buffer._is_tensordict:
        return None
    engine = buffer._trl_shared
    reduction = buffer._sampler.reduction if engine.is_prioritized else engine.reduction
    return buffer.priority_key, reduction, is_used


def defaults(buffer: Any) -> dict[str, Any]:
    """How the buffer reads a batch, for a client or a loaded buffer to do the same."""
    found = {"dim_extend": buffer.dim_extend, "is_plain": not buffer._is_tensordict}
    if key := priority_key(buffer):
        found |= {"fields": buffer._trl_shared.fields, "priority_key": key[0], "reduction": key[1]}
    return found

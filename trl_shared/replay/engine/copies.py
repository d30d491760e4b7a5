"""A buffer's copies: pickled, forked, deep, or in a DataLoader's worker."""

import contextlib
import copy
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torchrl.data import SamplerWithoutReplacement

from trl_shared.replay.engine import generators
from trl_shared.replay.engine.engine import Engine, inheritance_in
from trl_shared.replay.persistence import torch_save
from trl_shared.runtime.hooks import renew_after_fork

# TorchRL's threads, locks and unfinished work. These never cross to another process.
_LOCAL = (
    *("_replay_lock", "_futures_lock", "_write_lock", "_readiness_condition"),
    *("_prefetch_queue", "_prefetch_executor", "_pending_update_futures", "_update_executor"),
    *("_sample_dependency", "_iterator"),
)


def renew_locks(buffer: Any) -> None:
    """None of them is shared, so a process that is killed holds up no other (G3)."""
    buffer._replay_lock, buffer._futures_lock = threading.RLock(), threading.RLock()
    buffer._write_lock = contextlib.nullcontext()
    buffer._readiness_condition = threading.Condition()
    buffer._prefetch_queue, buffer._pending_update_futures = deque(), deque()
    buffer._prefetch_executor = (
        ThreadPoolExecutor(buffer._prefetch_cap) if buffer._prefetch else None
    )
    buffer._update_executor = buffer._sample_dependency = buffer._iterator = None
    buffer._sample_call_count_value = buffer._sampled_item_count_value = 0  # the store counts
    renew_after_fork(buffer, _after_fork)


def get_state(buffer: Any) -> dict[str, Any]:
    state = {name: value for name, value in vars(buffer).items() if name not in _LOCAL}
    state["_trl_shared"] = buffer._trl_shared.inheritance()
    is_saved = buffer._rng is not None and torch_save.is_in_torch_save()
    if is_saved and torch_save.holds_rows(buffer._storage._rows.store):
        return state  # the copy's generator goes on where this one is
    return state | {"_rng": _seed_of(buffer)}


def set_state(buffer: Any, state: dict[str, Any]) -> None:
    inherited = inheritance_in(state := dict(state))
    vars(buffer).update(state)
    buffer._storage._buffers.add(buffer)
    is_whole = isinstance(rng := state["_rng"], torch.Generator)
    _become_copy(buffer, inherited, None if is_whole else rng)
    if is_whole:
        buffer.set_rng(rng)


def deep_copy(buffer: Any, memo: dict[int, Any]) -> Any:
    buffer.synchronize()
    clone = memo[id(buffer)] = object.__new__(type(buffer))
    clone.__setstate__(copy.deepcopy(buffer.__getstate__(), memo))
    clone.set_rng(None if buffer._rng is None else buffer._rng.clone_state())
    clone._trl_shared.multi_step.held = buffer._trl_shared.multi_step.held
    return clone


def become_worker(buffer: Any, seed: int) -> None:
    """A DataLoader's seed makes a run repeatable, but two ranks often give theirs the same."""
    buffer._prefetch = False  # the loader prefetches
    buffer.set_rng(generators.from_text(f"{buffer._trl_shared.parents_seed} worker {seed}"))


def _after_fork(buffer: Any) -> None:
    if hasattr(buffer, "_rng") and not buffer._storage._rows.store.closed:
        _become_copy(buffer, buffer._trl_shared.inheritance(), _seed_of(buffer))


def _become_copy(buffer: Any, inherited: dict[str, Any], seed: int | None) -> None:
    engine = buffer._trl_shared = Engine(inherited)
    engine.parents_seed, store = engine.own_seed, buffer._storage._rows.store
    renew_locks(buffer)
    buffer.set_rng(None if seed is None else generators.distinct(store, seed))
    # Two handles must not go through one permutation. A deep copy has rows of its own.
    if isinstance(buffer._sampler, SamplerWithoutReplacement) and not store.is_creator:
        buffer._sampler._empty()


def _seed_of(buffer: Any) -> int | None:
    # Not its state: reading that takes a lock, which a fork may have left held.
    return None if buffer._rng is None else int(buffer._rng.initial_seed())

"""`SharedReplayBuffer`, and attaching to one by name."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, cast

import torch

from trl_shared.layout.keys import Key
from trl_shared.layout.priorities import REDUCTIONS
from trl_shared.layout.settings import Wanted
from trl_shared.layout.tuples import checked_fields
from trl_shared.replay.engine import parts
from trl_shared.replay.engine.engine import Engine
from trl_shared.replay.options import HandleOptions
from trl_shared.replay.persistence.opening import Opener
from trl_shared.replay.storage import SharedStorage
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.local import scratch
from trl_shared.ring.local.opening import find
from trl_shared.ring.local.ring import LocalRing
from trl_shared.rows.backend import TORCH

_Fields = Sequence[str | Key]

WITHOUT_EFFECT = ("existsok", "shared_init", "auto_cleanup", "consolidated", "cleanup_memmap")
_RATE_LIMIT = ("samples_per_insert", "min_size", "tolerance")


class SharedReplayBuffer(SharedTensorDictBuffer):
    """A `TensorDictReplayBuffer` on a `SharedStorage`, with the keywords of both.

    Args:
        fields: keys for the items of tuples, which `add` and `extend` then take. Whoever
            attaches gets the same fields, unless they pass their own.
        samples_per_insert, min_size, tolerance: a rate limit, for all processes. With `I`
            transitions written and `S` sampled, sampling needs `I >= min_size`, and both sides
            keep `I * samples_per_insert - S` within `tolerance` of what it is at `min_size`. With
            no tolerance, writers never wait and `S <= I * samples_per_insert`.
        consume_after_n_samples: makes a queue: rows come out in order, each so many times, and
            writers wait when it is full.

    **Under a rate limit:**

    - `min_size` is 0 by default. The write that reaches it is accepted even if it overshoots the
      tolerance. `empty()` resets both counts. A batch that its reader loses still counts.
    - The constructor raises `ValueError` if `min_size` is above `max_size`, or if even single rows
      would deadlock with `batch_size`. So does a call whose batch is wider than twice the
      tolerance, unless it is a write that fits now.
    - If writers and samplers wait for each other, a writer warns after 20 seconds, and waits on.
    - `attach` and `SharedStorage` take the limit that the buffer has. Here another limit, or none,
      raises `ValueError`.

    **In a queue,** `len` counts the rows that are still to be given out, though indexing reaches
    the others until they are overwritten. `for batch in rb` stops when there is no batch, without
    waiting. A `sample` that keeps losing its rows to other readers raises `TimeoutError`.

    The methods below are those of every buffer on a `SharedStorage`, and of one from `connect`.
    TorchRL's other methods work too.

    Example:
        >>> import numpy as np
        >>> from trl_shared import SharedReplayBuffer
        >>> rb = SharedReplayBuffer(1000, fields=("state", "reward"), batch_size=4)
        >>> rb.extend([(np.zeros(3), 1.0), (np.ones(3), 0.5)])
        tensor([0, 1])
        >>> rb.sample()["state"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        max_size: int,
        *,
        name: str | None = None,
        path: str | os.PathLike[str] | None = None,
        ndim: int | None = None,
        dedup: Any = None,
        compress: Any = None,
        ragged: Any = None,
        heap_size: int | None = None,
        new_keys: str | None = None,
        optional: Any = None,
        dtypes: Any = None,
        force: bool = False,
        exclusive: bool = False,
        resume_from: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = "cpu",
        fields: _Fields | None = None,
        samples_per_insert: float | None = None,
        min_size: int | None = None,
        tolerance: float | None = None,
        **kwargs: Any,
    ) -> None:
        engine = self._trl_shared = Engine()
        engine.rate = samples_per_insert, min_size, tolerance
        engine.reduction = kwargs.pop("_reduction", engine.reduction)  # a checkpoint's
        for keyword in WITHOUT_EFFECT:
            kwargs.pop(keyword, None)
        defaults = {"fields": checked_fields(fields), "dim_extend": kwargs.get("dim_extend")}

        wanted = Wanted.of(
            TORCH,
            max_size,
            ndim=ndim,
            dedup=dedup,
            compress=compress,
            ragged=ragged,
            heap_size=heap_size,
            new_keys=new_keys,
            optional=optional,
            dtypes=dtypes,
        )
        kwargs["device"] = device
        options = HandleOptions.taken_from(kwargs)
        where = name, path, scratch_dir, force, exclusive, resume_from, timeout
        opener = Opener(*where, *kwargs.pop("_checkpoint", ()))
        opener.checkpointer = kwargs.get("checkpointer")

        # A name or path outlives this call, so it is made once every keyword has passed (G5).
        trial = LocalRing.open(wanted.settings, parent=scratch_dir, defaults=defaults)
        _build(self, trial, options, fields, kwargs)
        self._storage.scratch_dir = None if scratch_dir is None else os.fspath(scratch_dir)
        if name is None and path is None and resume_from is None and opener.source is None:
            if scratch_dir is not None:
                scratch.adopt(trial)
            return
        defaults |= {key: parts.defaults(self)[key] for key in ("priority_key", "reduction")}
        with contextlib.ExitStack() as on_error:
            limit = trial.limit or NO_LIMIT
            self._storage.close()
            ring = opener.open(wanted, defaults, limit)
            on_error.callback(ring.close)
            named = SharedStorage._on(ring, options)
            named._resumed, named.scratch_dir = opener.resumed, self._storage.scratch_dir
            named.checkpointer = self._storage.checkpointer
            self.set_storage(named, self._collate_fn)
            _take_defaults(self, fields, kwargs)
            on_error.pop_all()


def _build(
    buffer: Any,
    store: Store,
    options: HandleOptions | None,
    fields: _Fields | None,
    kwargs: dict[str, Any],
) -> None:
    with contextlib.ExitStack() as on_error:
        on_error.callback(store.close)
        storage = SharedStorage._on(store, options or HandleOptions.taken_from(kwargs))
        cast(Any, super(SharedReplayBuffer, buffer)).__init__(storage=storage, **kwargs)
        _take_defaults(buffer, fields, kwargs)
        on_error.pop_all()


def _take_defaults(buffer: Any, fields: _Fields | None, kwargs: dict[str, Any]) -> None:
    """What says how to read a batch is the creator's, unless this process says otherwise."""
    engine, stored = buffer._trl_shared, buffer._storage._rows.store.defaults
    engine.fields = checked_fields(stored.get("fields") if fields is None else fields)
    if kwargs.get("dim_extend") is None:
        time_dim = stored.get("dim_extend")
        buffer._dim_extend = buffer._storage.ndim - 1 if time_dim is None else time_dim
    if "priority_key" not in kwargs and (key := stored.get("priority_key")):
        buffer.priority_key = key if isinstance(key, str) else tuple(key)
    if stored.get("reduction") in list(REDUCTIONS):
        engine.reduction = stored["reduction"]


def attach(
    name: str | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    readonly: bool = False,
    force: bool = False,
    fields: _Fields | None = None,
    **kwargs: Any,
) -> SharedReplayBuffer:
    """Opens a buffer that some process of this user has named, or has made in the folder `path`.

    `fields`, `dim_extend`, `priority_key` and `reduction` default to those of the
    `SharedReplayBuffer` that made it. Under a rate limit, a read-only handle, such as an
    evaluator's, waits only for `min_size`, and its samples do not count.

    Args:
        timeout: seconds to wait for the name to appear.
        readonly: make every write through this handle raise `PermissionError`.
        force: open a `path` even though a power cut may have torn its rows.
        kwargs: the keywords that belong to one process: `batch_size`, `sampler`, `transform`...

    Raises:
        FileNotFoundError: no buffer has this name.

    Example:
        >>> import trl_shared
        >>> rb = trl_shared.SharedReplayBuffer(1000, name="run1")
        >>> _ = rb.add({"reward": 1.0})
        >>> len(trl_shared.attach("run1", batch_size=4))
        1
        >>> trl_shared.unlink("run1")
    """
    return buffer_on(find(name, path, timeout, readonly, force), fields, **kwargs)


def buffer_on(store: Store, fields: _Fields | None = None, **kwargs: Any) -> SharedReplayBuffer:
    buffer = SharedReplayBuffer.__new__(SharedReplayBuffer)
    buffer._trl_shared = Engine({"rate": tuple(kwargs.pop(name, None) for name in _RATE_LIMIT)})
    _build(buffer, store, None, fields, kwargs)
    return buffer

"""Makes a new buffer from a checkpoint."""

import contextlib
from dataclasses import asdict
from functools import partial
from typing import Any, cast

from torchrl.data import PromptGroupSampler, ReplayBuffer, TensorDictMaxValueWriter

from trl_shared.checkpoint.access import PathLike, read_checkpoint
from trl_shared.checkpoint.checkpoint import Checkpoint, Progress, no_progress
from trl_shared.layout.priorities import REDUCTIONS
from trl_shared.layout.settings import Wanted
from trl_shared.replay.options import KEYWORDS
from trl_shared.replay.persistence import handle_state
from trl_shared.replay.persistence.methods import hints_of
from trl_shared.replay.persistence.sampler_state import build_sampler
from trl_shared.replay.shared_buffer import WITHOUT_EFFECT, SharedReplayBuffer
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Settings
from trl_shared.rows.backend import TORCH
from trl_shared.runtime.deadline import Deadline

_LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"
_OF_STORAGE = {
    *_LIMITS,
    *asdict(Settings(1)),
    *WITHOUT_EFFECT,
    "_reduction",
    *KEYWORDS,
    "exclusive",
    "force",
    "name",
    "path",
    "scratch_dir",
    "fields",
    "priority_key",
}


def load(
    path: PathLike,
    name: str | None = None,
    *,
    buffer_path: PathLike | None = None,
    timeout: float | None = None,
    **kwargs: Any,
) -> Any:
    """Makes a new buffer from what this or a stock TorchRL buffer's `dumps` saved.

    Args:
        name: for the new buffer.
        buffer_path: a folder for the new buffer, as `SharedReplayBuffer`'s `path`.
        timeout: seconds to wait for another process that is saving or loading `path`.
        kwargs: `SharedReplayBuffer`'s. The checkpoint gives the storage's, the limit, the batch
            size, the sampler and the generator, unless you do. A transform gets its saved state.
            With a smaller `max_size`, the newest rows are kept.

    For a sampler class of your own, it builds the base class and warns.

    **What a stock buffer saved** has no checksums, and its pickles are never run.

    - The Flat, Nested and H5 checkpointers: keys that end in "done", "terminated", "truncated" or
      "reward" go back under "next". For other keys, call `loads` on a buffer that has the same
      checkpointer, or a row with those keys. H5 needs `h5py`, and room in `TMPDIR`.
    - `ListStorage`, `LazyStackStorage`, and `CompressedListStorage` with its default codec: pass
      `max_size`, and `ragged` for rows of different shapes.
    - A pytree: keys that count from 0 become a tuple, other digits an integer, and a slash a level
      of nesting. To keep other containers, write one row and call `loads`.
    - A bare storage does not save its `ndim`. Make a buffer with it, and call `loads`.
    - A consuming buffer becomes a queue of the rows that have uses left. An epoch without
      replacement starts anew, and other samplers' state but priorities is dropped with a warning.
    - Text is not in a compact checkpoint, or in a tensor storage's state dict.
    - Each member of an ensemble loads from `storage/<number>`.

    Example:
        >>> import tempfile, trl_shared
        >>> rb = trl_shared.SharedReplayBuffer(1000)
        >>> _ = rb.extend({"reward": [1.0, 2.0, 3.0]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rb.dumps(folder)
        ...     trl_shared.load(folder, max_size=2)["reward"]
        tensor([2., 3.])
    """
    return load_with(
        no_progress, path, Deadline(timeout), {"name": name, "path": buffer_path, **kwargs}
    )


def load_with(progress: Progress, path: PathLike, deadline: Deadline, given: dict[str, Any]) -> Any:
    wanted = Wanted.of(TORCH, 1, **{key: given.get(key) for key in ("ragged", "dedup", "compress")})
    hints = hints_of(given.get("checkpointer"), given.get("ndim"), wanted.settings)
    return read_checkpoint(path, True, deadline, partial(_new_buffer, progress, given), hints)


def _new_buffer(progress: Progress, given: dict[str, Any], source: Checkpoint) -> Any:
    options = _options(source, given | {"exclusive": True})
    is_plain = source.layout and getattr(source.layout.root, "kind", None) != "tensordict"
    own = {key: options.pop(key) for key in options.keys() - _OF_STORAGE if is_plain}
    with contextlib.ExitStack() as on_error:
        buffer = SharedReplayBuffer(**options, _checkpoint=(source, progress))
        on_error.callback(buffer.close)
        on_error.callback(cast(LocalRing, buffer._trl_shared_rows.store).segment.remove)
        if is_plain:
            buffer._trl_shared_rows.labelled = False
            buffer = ReplayBuffer(storage=buffer.storage, **own)
        chosen = "batch_size", "exponents", "rng" * ("generator" in given)
        handle_state.apply(
            buffer, {key: v for key, v in source.handle.items() if key not in chosen}
        )
        on_error.pop_all()
    return buffer


def _options(source: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    if source.layout is None and not source.defaults and "max_size" not in given:
        raise ValueError("this checkpoint has no rows, and does not tell its size; pass max_size")
    options = asdict(source.settings) | {"batch_size": source.handle.get("batch_size")}
    options |= {"dtypes": dict(source.settings.dtypes), "dedup": dict(source.settings.dedup)}
    options["ragged"] = () in source.settings.ragged or source.settings.ragged
    options |= {key: source.defaults.get(key) for key in ("fields", "dim_extend")}
    if key := source.defaults.get("priority_key"):
        options["priority_key"] = key if isinstance(key, str) else tuple(key)
    if source.defaults.get("reduction") in list(REDUCTIONS):
        options["_reduction"] = source.defaults["reduction"]
    if not given.keys() & set(_LIMITS):
        limit = source.limit
        values = limit.samples_per_insert, limit.min_size or None, limit.tolerance
        options |= zip(_LIMITS, (*values, limit.uses if limit.queue_size else None), strict=True)
    if ranking := source.limit.ranking:
        options["writer"] = TensorDictMaxValueWriter(ranking.key, ranking.reduction)
    options |= given
    if options.get("sampler") is None:
        sampler = build_sampler(source.handle)
        if isinstance(sampler, PromptGroupSampler) or not options.get("consume_after_n_samples"):
            options["sampler"] = sampler
    return options

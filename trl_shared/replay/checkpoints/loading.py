"""`load`."""

import contextlib
import errno
from dataclasses import asdict
from typing import Any

from torchrl.data import ReplayBuffer

from trl_shared._threads import on_one_thread
from trl_shared.replay.checkpoints.methods import PathLike, opened
from trl_shared.replay.checkpoints.restoring import restore
from trl_shared.replay.checkpoints.source import Progress, Source
from trl_shared.replay.shared_buffer import SharedReplayBuffer
from trl_shared.ring.deadline import Deadline
from trl_shared.shm.segment import unlink

_LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"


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
        kwargs: `SharedReplayBuffer`'s. The checkpoint gives the defaults for all but the sampler
            and the transform. With a smaller `max_size`, the newest rows are kept.

    Example:
        >>> import tempfile, trl_shared
        >>> rb = trl_shared.SharedReplayBuffer(1000)
        >>> _ = rb.extend({"reward": [1.0, 2.0, 3.0]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rb.dumps(folder)
        ...     trl_shared.load(folder, max_size=2)["reward"]
        tensor([2., 3.])
    """
    return load_with(max, path, Deadline(timeout), {"name": name, "path": buffer_path, **kwargs})


def load_with(progress: Progress, path: PathLike, deadline: Deadline, given: dict[str, Any]) -> Any:
    with opened(path, True, deadline) as source, contextlib.ExitStack() as on_error:
        buffer = on_error.enter_context(SharedReplayBuffer(**_options(source, given)))
        if not buffer._rows.ring.is_creator:
            message = "a buffer is there already; remove it, or replace its rows with loads(path)"
            raise FileExistsError(errno.EEXIST, message, str(given["name"] or given["path"]))
        if given["name"] is not None:
            on_error.callback(unlink, given["name"])
        on_one_thread(lambda: restore(buffer._rows, source, progress))
        on_error.pop_all()
    if source.layout is None or getattr(source.layout.root, "kind", None) == "tensordict":
        return buffer
    buffer._rows.labelled = False
    own = {"batch_size": buffer._batch_size, "sampler": buffer.sampler, "generator": buffer._rng}
    return ReplayBuffer(storage=buffer.storage, transform=given.get("transform"), **own)


def _options(source: Source, given: dict[str, Any]) -> dict[str, Any]:
    if source.layout is None and not source.defaults and "max_size" not in given:
        raise ValueError("this checkpoint has no rows, and does not tell its size; pass max_size")
    options = asdict(source.settings) | {"batch_size": source.handle.get("batch_size")}
    options |= {key: source.defaults.get(key) for key in ("fields", "dim_extend")}
    if key := source.defaults.get("priority_key"):
        options["priority_key"] = key if isinstance(key, str) else tuple(key)
    if not given.keys() & set(_LIMITS):
        limit = source.limit
        values = limit.samples_per_insert, limit.min_size or None, limit.tolerance
        options |= zip(_LIMITS, (*values, 1 if limit.queue_size else None), strict=True)
    return options | given

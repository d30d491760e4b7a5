"""From a constructor's keywords to its ring."""

import os
from typing import Any

import torch

from trl_shared.replay.values import as_key
from trl_shared.ring.limits import Limit
from trl_shared.ring.ring import Ring
from trl_shared.ring.schema import Settings


def settings_of(
    max_size: int, ndim: int, compress: Any, heap_size: int | None, device: Any
) -> Settings:
    if device not in (None, "auto") and torch.device(device).type != "cpu":
        raise ValueError(
            f"Memory map device other than CPU isn't supported, and device is {device!r}; move "
            "samples with rb.append_transform(lambda batch: batch.to(device))"
        )
    given = [compress] if isinstance(compress, str) else compress or []
    keys = list(map(as_key, given)) if isinstance(given, list | tuple | set) else [None]
    if not all(keys):
        raise TypeError(
            f"compress must list keys, as in ['pixels', ('next', 'pixels')], not {compress!r}"
        )
    return Settings.checked(max_size, ndim, keys, heap_size)


def open_ring(
    settings: Settings,
    name: str | None,
    path: str | os.PathLike[str] | None,
    scratch_dir: str | os.PathLike[str] | None,
    force: bool,
    defaults: dict[str, Any] | None = None,
    limit: Limit | None = None,
) -> Ring:
    if name is not None and scratch_dir is not None:
        raise ValueError(
            "scratch_dir is for unnamed buffers, as attach(name) could not find one there; set "
            "TRL_SHARED_DIR to move named ones"
        )
    if path is not None and (name is not None or scratch_dir is not None):
        raise ValueError("a buffer with a path has no name and no scratch_dir; leave them out")
    return Ring.open(settings, name, scratch_dir, defaults, limit, path, force)

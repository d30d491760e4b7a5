"""Shares the state of transforms that collect rows from several writers, such as `MCAdvantage`."""

import multiprocessing
import warnings
from typing import Any

from torch import nn


def share_write_state(transform: Any) -> None:
    """What `shared=True` does, for the transforms that say they need it."""
    for step in transform.modules() if isinstance(transform, nn.Module) else ():
        if not getattr(step, "requires_shared_write_state", False):
            continue
        # TorchRL keeps that state in a manager process, which a daemon may not start.
        if hasattr(step, "share_memory_") and not multiprocessing.current_process().daemon:
            _with_fork(step.share_memory_)
        else:
            warnings.warn(
                f"{type(step).__name__} keeps rows between writes, and cannot share them here, so "
                "each process sees only its own; write through one process",
                stacklevel=2,
            )


def _with_fork(start: Any) -> None:
    """Spawn would run a script again that has no main guard, and needed none."""
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        multiprocessing.set_start_method("fork", force=True)
        start()
    finally:
        multiprocessing.set_start_method(method, force=True)

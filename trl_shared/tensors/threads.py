"""Keeps our torch calls off OpenMP's thread pool, which hangs in a child forked after its use."""

import ctypes
import os
from collections.abc import Callable
from typing import TypeVar

import torch

from trl_shared._native import core

_T = TypeVar("_T")

# Unlike torch.set_num_threads, these touch only the calling thread and build no new pool. A
# torch without OpenMP lacks them.
_torch = ctypes.PyDLL(torch._C.__file__)
_set_threads: Callable[[int], object] = getattr(
    _torch, "omp_set_num_threads", torch.set_num_threads
)
# MKL ignores OpenMP's setting once it has one of its own. This returns the last, or 0 for none.
_set_mkl_threads: Callable[[int], int] = getattr(_torch, "MKL_Set_Num_Threads_Local", int)

# Large reads use as many threads as torch may, but start their own.
core.count_threads_with(torch.get_num_threads)

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def on_safe_threads(work: Callable[..., _T], *arguments: object) -> _T:
    """For heavy work, such as a transform: it keeps its threads wherever they are known to work."""
    return on_one_thread(lambda: work(*arguments)) if _is_forked else work(*arguments)


def on_one_thread(work: Callable[[], _T]) -> _T:
    # No context manager: Ctrl-C can land on entering its __exit__, and the setting would stay.
    before, mkl_before = torch.get_num_threads(), 0
    try:
        _set_threads(1)
        if _is_forked:
            mkl_before = _set_mkl_threads(1)
        return work()
    finally:
        try:
            _set_threads(before)
        finally:
            if _is_forked:
                _set_mkl_threads(mkl_before)

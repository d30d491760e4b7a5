"""Keeps our torch calls off OpenMP's thread pool, which hangs in a child forked after its use."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

import torch

from trl_shared.replay._compat import TORCH_LIBRARY

_T = TypeVar("_T")

# Unlike torch.set_num_threads, this touches only the calling thread and builds no new pool.
_set_threads = ctypes.PyDLL(TORCH_LIBRARY).omp_set_num_threads


def on_one_thread(work: Callable[[], _T]) -> _T:
    # No context manager: Ctrl-C can land on entering its __exit__, and the setting would stay.
    before = torch.get_num_threads()
    try:
        _set_threads(1)
        return work()
    finally:
        _set_threads(before)

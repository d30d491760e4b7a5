"""Keeps our torch calls off OpenMP's thread pool, which hangs in a child forked after its use."""

import ctypes

import torch

from trl_shared.replay._compat import TORCH_LIBRARY

# Unlike torch.set_num_threads, this touches only the calling thread and builds no new pool.
_set_threads = ctypes.PyDLL(TORCH_LIBRARY).omp_set_num_threads


class OneThread:
    """Inside `with OneThread():`, torch works on the calling thread alone."""

    def __enter__(self) -> None:
        self._before = torch.get_num_threads()
        _set_threads(1)

    def __exit__(self, *_: object) -> None:
        _set_threads(self._before)

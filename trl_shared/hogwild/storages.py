"""Lets a plain pickle share the memory of a tensor, as only torch's own pickler does.

Parameters stay in torch's shared memory. Moving them to a segment would cut off, in silence, each
process that already has the model.
"""

import errno
import os
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage
from torch.multiprocessing import get_sharing_strategy

from trl_shared.shm.memory import open_memory
from trl_shared.shm.segment import Segment

# G7: a pickle keeps what it names until its maker ends.
_pinned: dict[int, UntypedStorage] = {}


class Place(NamedTuple):
    """Where another process on this machine finds a tensor."""

    handle: tuple[Any, ...]  # a descriptor's path and inode, or a manager and a file's name
    size: int
    offset: int
    strides: tuple[int, ...]


def place_of(tensor: Tensor) -> Place | None:
    storage: Any = tensor.untyped_storage()
    if not storage.nbytes():
        return None
    if get_sharing_strategy() == "file_system":
        *handle, size = storage._share_filename_cpu_()
    else:
        fd, size = storage._share_fd_cpu_()
        handle = [f"/proc/{os.getpid()}/fd/{fd}", _inode(os.fstat(fd))]
    _pinned[storage.data_ptr()] = storage
    return Place((*handle,), size, int(tensor.storage_offset()), tensor.stride())


def move_to(tensor: Tensor, place: Place) -> None:
    shared: Any = tensor.new_empty(0)
    tensor.data = shared.set_(_storage_at(place), place.offset, tensor.shape, place.strides)


def storage_of(segment: Segment, size: int) -> UntypedStorage:
    return _mapped(open_memory(segment, size), size)


def _storage_at(place: Place) -> Any:
    where, which = place.handle
    try:
        if isinstance(which, bytes):
            return UntypedStorage._new_shared_filename_cpu(where, which, place.size)
        if _inode(os.stat(where)) == which:  # the pid may be another process's by now
            return _mapped(os.open(where, os.O_RDWR), place.size)
    except (OSError, RuntimeError):
        pass
    raise FileNotFoundError(
        errno.ENOENT,
        "the process that pickled this optimizer has ended, or is in another container; pickle it "
        "in one that outlives the transfer. Other machines need SharedParameters",
    )


def _mapped(fd: int, size: int) -> UntypedStorage:
    try:
        return UntypedStorage._new_shared_fd_cpu(fd, size)  # type: ignore[attr-defined, no-any-return]
    finally:
        os.close(fd)


def _inode(file: os.stat_result) -> tuple[int, int]:
    return file.st_dev, file.st_ino

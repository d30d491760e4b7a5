"""File descriptors, threads and address space. libzmq aborts the process if it finds none."""

import _thread
import contextlib
import errno
import mmap
import os
import resource
import threading
from collections.abc import Callable
from typing import Any

from trl_shared.runtime.deadline import Deadline

_DESCRIPTORS = "/proc/self/fd"
_MOST_DESCRIPTORS = 1 << 20  # some programs close every possible one, and inherit this limit
_SPARE_BYTES = 16 << 20  # for a thread's stack, and its first allocations


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))


def free_descriptors() -> int:
    try:
        # From Linux 6.2 on, the folder's size is the count.
        used = os.stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS)) - 1
    except OSError as error:
        if is_out_of_descriptors(error):
            return 0
        raise
    return descriptor_limit() - used


def is_out_of_descriptors(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def out_of_descriptors() -> OSError:
    return OSError(
        errno.EMFILE,
        f"this process has too few file descriptors left, of {descriptor_limit():,}; close files "
        "or handles, or raise the limit with `ulimit -n`",
    )


def _out_of_threads() -> OSError:
    return OSError(
        errno.EAGAIN,
        "this process cannot start more threads; raise its limit on processes (`ulimit -u`, or "
        "the container's) or on address space (`ulimit -v`)",
    )


def start_thread(work: Callable[..., object], *arguments: Any) -> None:
    """Starts a daemon thread atomically. Ctrl-C can leave `Thread.start` with a lock held."""
    _try_memory()  # a thread that gets a stack but no memory dies before it runs
    try:
        _thread.start_new_thread(work, arguments)
    except RuntimeError:
        raise _out_of_threads() from None


def require(descriptors: int, threads: int = 0) -> None:
    """Raises `OSError` unless so many more are to be had."""
    if free_descriptors() < descriptors:
        raise out_of_descriptors()
    if threads:
        _try_threads(threads)
        _try_memory()


def _try_memory() -> None:
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ).close()
    except OSError:
        raise _out_of_threads() from None


def _try_threads(count: int) -> None:
    gate, ids = threading.Lock(), []

    def wait() -> None:
        ids.append(threading.get_native_id())
        with gate:
            pass

    with gate:
        for _ in range(count):
            start_thread(wait)

    def are_gone() -> bool:
        return len(ids) == count and not any(os.path.exists(f"/proc/self/task/{n}") for n in ids)

    # The threads count against the limits until the kernel has removed them.
    Deadline(1).poll(are_gone, longest=0.001)

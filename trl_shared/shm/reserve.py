"""Reserves memory before it is mapped, so that no room is an error and never a SIGBUS (G7)."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trl_shared._native import core
from trl_shared.shm.records import open_own

_TMPFS = 0x01021994
_STEP = 64 << 20  # reserved at a time, so that Ctrl-C is answered

_MORE_SPACE = (
    "enlarge the file system (docker run --shm-size, or a memory-backed emptyDir in Kubernetes), "
    "set TRL_SHARED_DIR to a folder with more room, or use a smaller buffer"
)
_MORE_MEMORY = (
    "allow more memory, set TRL_SHARED_DIR to a folder on a disk, or use a smaller buffer"
)

# By cgroup version: the mount, then the files with the limit and the use.
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes")
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current")


def reserve(folder: Path, files: dict[str, int], *, spare: int = 0, start: int = 0) -> None:
    """Gives each file at least its size, if `spare` more bytes would fit too.

    Files never shrink, so any number of processes may reserve the same ones at once. The
    bytes before `start`, a multiple of a huge page, are known to be reserved.
    """
    in_memory = core.file_system(os.fsencode(folder)) == _TMPFS
    # Measured before the files are, so that what a rival reserves meanwhile is not counted twice.
    limits = [*_space(folder), *(memory_limits(Path("/")) if in_memory else ())]
    needed = spare + sum(max(0, size - _reserved(folder / name)) for name, size in files.items())
    for free, place, remedy in limits:
        if needed > free:
            raise OSError(errno.ENOSPC, _no_room(needed, free, place, remedy))

    for name, size in files.items():
        fd = open_own(folder / name, os.O_RDWR | os.O_CREAT)
        try:
            for offset in range(start, size, _STEP):
                length = min(_STEP, size - offset)
                if in_memory:
                    core.prefer_huge_pages(fd, offset, length)
                os.posix_fallocate(fd, offset, length)
        except OSError as error:
            message = f"the buffer needs {_bytes(needed)}, and was refused them ({error.strerror})"
            raise OSError(error.errno, f"{message}; {_MORE_SPACE}", str(folder)) from None
        finally:
            os.close(fd)


def _no_room(needed: int, free: int, place: str, remedy: str) -> str:
    return f"the buffer needs {_bytes(needed)}, but {place} has {_bytes(free)} free; {remedy}"


def _bytes(count: int) -> str:
    return f"{count} bytes ({count / 2**20:,.1f} MiB)"


def memory_of(folder: Path) -> int:
    """The bytes that the files in a folder and its subfolders take."""
    return sum(_reserved(Path(at, name)) for at, _, names in os.walk(folder) for name in names)


def _reserved(path: Path) -> int:
    try:
        return path.stat().st_blocks * 512
    except FileNotFoundError:
        return 0


def _space(folder: Path) -> Iterator[tuple[int, str, str]]:
    system = os.statvfs(folder)
    if system.f_blocks:  # a tmpfs with no size reports none
        mount = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        yield system.f_bavail * system.f_frsize, f"the file system {str(mount)!r}", _MORE_SPACE


def memory_limits(root: Path) -> Iterator[tuple[int, str, str]]:
    """Past these the kernel kills a process, rather than fail the reservation."""
    machine = _table(root / "proc/meminfo")
    yield (machine["MemAvailable:"] + machine["SwapFree:"]) << 10, "this machine", _MORE_MEMORY

    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use = _CGROUP_V1 if controllers else _CGROUP_V2
        path = PurePosixPath(name.lstrip("/"))
        for group in (root / mount / level for level in (path, *path.parents)):
            # A container sees only some levels, and a level with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                free = int((group / limit).read_text()) - int((group / use).read_text())
                stats, total = _table(group / "memory.stat"), "total_" * bool(controllers)
                cache = sum(stats.get(f"{total}{kind}_file", 0) for kind in ("active", "inactive"))
                yield max(0, free + cache), "the container's memory limit", _MORE_MEMORY


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}

"""Where a checkpoint's files are: in a folder, or in a state dict."""

import contextlib
import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from trl_shared.ring.deadline import Deadline
from trl_shared.ring.packed import Bytes
from trl_shared.shm.syncs import sync, sync_tree
from trl_shared.shm.turns import turn

MANIFEST = "trl_shared.json"
STOCK_MANIFEST = "storage_metadata.json"

_CURRENT, _NEXT, _PREVIOUS = "storage", ".storage.trl_shared-new", ".storage.trl_shared-old"
_WRITE_BACK = 8 << 20
_LOCK = ".trl_shared-lock"


class Store(ABC):
    """Its `str` says where it is."""

    @abstractmethod
    def append(self, name: str, data: Any) -> None: ...

    @abstractmethod
    def truncate(self, name: str, size: int) -> None: ...

    @abstractmethod
    def size(self, name: str) -> int:
        """0 if there is no such file."""

    @abstractmethod
    def read(self, name: str, offset: int, into: Bytes) -> int: ...

    def damaged(self, what: object) -> OSError:
        message = f"this checkpoint is damaged ({what}); use an earlier one, or copy it again"
        return OSError(errno.EBADMSG, message, str(self))


class InFolder(Store):
    """It keeps no file open, as a row may have more columns than a process has descriptors."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def _path(self, name: str) -> Path:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise self.damaged(f"it names the file {name[:200]!r}, outside its folder")
        return self.folder / name

    def append(self, name: str, data: Any) -> None:
        if not (path := self.folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            start = file.tell()
            if (start + file.write(data)) // _WRITE_BACK > start // _WRITE_BACK:
                # This starts the disk now, so that the last sync has little left to wait for.
                os.posix_fadvise(
                    file.fileno(), start - start % _WRITE_BACK, 0, os.POSIX_FADV_DONTNEED
                )

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.folder / name, size)

    def size(self, name: str) -> int:
        return path.stat().st_size if (path := self._path(name)).is_file() else 0

    def read(self, name: str, offset: int, into: Bytes) -> int:
        with open(self._path(name), "rb") as file:
            file.seek(offset)
            return file.readinto(into.data)


class InMemory(Store):
    def __init__(self, tensors: dict[str, torch.Tensor] | None = None) -> None:
        self._files: dict[str, Any] = {name: t.cpu().numpy() for name, t in (tensors or {}).items()}

    def __str__(self) -> str:
        return "a state dict"

    def tensors(self) -> dict[str, torch.Tensor]:
        files = self._files.items()
        return {name: torch.frombuffer(data, dtype=torch.uint8) for name, data in files if data}

    def append(self, name: str, data: Any) -> None:
        self._files.setdefault(name, bytearray()).extend(data)

    def truncate(self, name: str, size: int) -> None:
        del self._files[name][size:]

    def size(self, name: str) -> int:
        return len(self._files.get(name, ()))

    def read(self, name: str, offset: int, into: Bytes) -> int:
        part = self._files[name][offset : offset + into.size]
        into[: len(part)] = part
        return len(part)


@contextlib.contextmanager
def replacing(path: Path, deadline: Deadline) -> Iterator[InFolder]:
    """A folder that takes the place of `path`'s checkpoint once it is whole and on the disk."""
    current, draft, previous = path / _CURRENT, path / _NEXT, path / _PREVIOUS
    path.mkdir(parents=True, exist_ok=True)
    with _alone(path, deadline):
        is_foreign = current.exists() and os.listdir(current) and not _is_checkpoint(current)
        if is_foreign or current.is_symlink():
            message = "this is in the way, as it is a link or no checkpoint; use another path"
            raise FileExistsError(errno.EEXIST, message, str(current))
        if previous.exists() and not current.exists():  # a saver was killed between its renames
            previous.rename(current)
        for leftover in (draft, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            draft.mkdir()
            yield InFolder(draft)
            sync_tree(draft)
            if current.exists():
                current.rename(previous)
            draft.rename(current)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(path)
        sync(path.parent)
        shutil.rmtree(previous, ignore_errors=True)


@contextlib.contextmanager
def opening(path: Path, deadline: Deadline) -> Iterator[InFolder]:
    """The latest whole checkpoint in `path`, which nobody replaces meanwhile."""
    with _alone(path, deadline) if os.access(path, os.W_OK) else contextlib.nullcontext():
        folder = path / (_CURRENT if (path / _CURRENT).exists() else _PREVIOUS)
        if not _is_checkpoint(folder):
            message = "there is no whole checkpoint here; pass the path that dumps() was given"
            raise FileNotFoundError(errno.ENOENT, message, str(path))
        yield InFolder(folder)


def _is_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, STOCK_MANIFEST))


def _alone(path: Path, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
    return turn(path / _LOCK, deadline.nap, f"saving or loading {str(path)!r}")

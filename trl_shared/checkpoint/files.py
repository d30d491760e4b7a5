"""Where a checkpoint's files are: in a folder, or in a state dict."""

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch

from trl_shared.checkpoint import stock_marks
from trl_shared.ring.packed import Bytes
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.durable import discard, rename_if_free, sync, write_folder
from trl_shared.shm.file_lock import run_locked

MANIFEST = "trl_shared.json"
CURRENT = "storage"

_NEXT, _PREVIOUS = ".storage.trl_shared-new", ".storage.trl_shared-old"
_WRITE_BACK = 8 << 20
_LOCK = ".trl_shared-lock"

_T = TypeVar("_T")


class Files(ABC):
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


class FolderFiles(Files):
    """It keeps no file open, as a row may have more columns than a process has descriptors."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._identity = _identity(folder)
        self._were_read: set[str] = set()

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def is_own(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def path(self, name: str) -> Path:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise self.damaged(f"it names the file {name[:200]!r}, outside its folder")
        return self.folder / name

    def append(self, name: str, data: Any) -> None:
        if not (path := self.folder / name).exists():
            # Never the draft itself: another saver may have removed it, with the files so far.
            for parent in reversed(PurePosixPath(name).parents[:-1]):
                (self.folder / parent).mkdir(exist_ok=True)
        with open(path, "ab") as file:
            if not (start := file.tell()):  # a new file changes the folder's time
                self._identity = _identity(self.folder)
            if (start + file.write(data)) // _WRITE_BACK > start // _WRITE_BACK:
                # This starts the disk now, so that the last sync has little left to wait for. It
                # also frees the pages that are on the disk, unless the saver looks back at them.
                first = start - start % _WRITE_BACK if name in self._were_read else 0
                os.posix_fadvise(file.fileno(), first, 0, os.POSIX_FADV_DONTNEED)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.folder / name, size)

    def size(self, name: str) -> int:
        return path.stat().st_size if (path := self.path(name)).is_file() else 0

    def read(self, name: str, offset: int, into: Bytes) -> int:
        self._were_read.add(name)
        with open(self.path(name), "rb") as file:
            file.seek(offset)
            count = file.readinto(into.data)
        self.check_unchanged()
        return count

    def check_unchanged(self) -> None:
        """G2 where the folder could not be locked: no row mixes two checkpoints' files."""
        if _identity(self.folder) != self._identity:
            message = "this checkpoint was replaced while it was being read; load it again"
            raise OSError(errno.ESTALE, message, str(self)) from None


class MemoryFiles(Files):
    def __init__(self, tensors: dict[str, Any] | None = None) -> None:
        self._files: dict[str, Any] = {
            name: torch.as_tensor(data, device="cpu").numpy()
            for name, data in (tensors or {}).items()
        }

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


def replace(path: Path, deadline: Deadline, write: Callable[[FolderFiles], None]) -> None:
    """`write` fills a folder, which replaces `path`'s checkpoint once it is all on the disk."""
    current, drafts, previous = path / CURRENT, path / _NEXT, path / _PREVIOUS

    def publish(draft: Path) -> None:
        while not rename_if_free(draft, current):
            discard(previous, drafts)
            with contextlib.suppress(FileNotFoundError):  # an unlocked saver has moved it
                rename_if_free(current, previous)

    def save() -> None:
        if current.is_symlink() or _holds_other_files(current):
            message = "this is in the way, as it is a link or no checkpoint; use another path"
            raise FileExistsError(errno.EEXIST, message, str(current))
        write_folder(drafts, lambda draft: write(FolderFiles(draft)), publish, 0o777)
        sync(path.parent)
        discard(previous, drafts)

    path.mkdir(parents=True, exist_ok=True)
    _alone(path, deadline, save)


def read(path: Path, deadline: Deadline | None, use: Callable[[FolderFiles], _T]) -> _T:
    """Calls `use` with the latest complete checkpoint in `path`.

    `path` may be the storage's own folder or file too, as a stock storage saves straight to it.
    With no `deadline` it takes no lock, so it holds up no saver, and fails if one overtakes it.
    """
    if path.name == CURRENT and _latest(path) == path:
        path = path.parent

    def load() -> _T:
        if (folder := _latest(path)) is None:
            message = "there is no whole checkpoint here; pass the path that dumps() was given"
            raise FileNotFoundError(errno.ENOENT, message, str(path))
        files = FolderFiles(folder)
        try:
            return use(files)
        except OSError:
            files.check_unchanged()
            raise

    return _alone(path, deadline, load) if deadline and path.is_dir() else load()


def was_ever_saved(path: Path) -> bool:
    """Any trace counts, so that a damaged checkpoint is an error and never an empty start."""
    try:
        names = os.listdir(path)
    except FileNotFoundError:
        return path.is_symlink()
    except NotADirectoryError:
        return True
    traces = {CURRENT, _PREVIOUS, stock_marks.BUFFER_RECORD}
    return bool(traces & set(names)) or _is_checkpoint(path)


def holds_checkpoint(path: Path) -> bool:
    return _latest(path) is not None


def _latest(path: Path) -> Path | None:
    inner = path / (CURRENT if (path / CURRENT).exists() else _PREVIOUS)
    return next(filter(_is_checkpoint, (inner, path)), None)


def _is_checkpoint(path: Path) -> bool:
    try:
        is_own = (path / MANIFEST).exists()
        return is_own or bool(stock_marks.marks_in(path)) or stock_marks.is_ensemble(path)
    except FileNotFoundError:  # a saver has just moved it
        return False


def _holds_other_files(folder: Path) -> bool:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return False
    # The other checkpointers' files could be another program's, unless a buffer saved them.
    if folder.with_name(stock_marks.BUFFER_RECORD).exists() and stock_marks.marks_in(folder):
        return False
    return bool(names) and not {MANIFEST, stock_marks.TENSORS} & set(names)


def _identity(folder: Path) -> tuple[int, int] | None:
    """The time tells a new folder from a removed one whose inode it has."""
    try:
        found = folder.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns


def _alone(path: Path, deadline: Deadline, work: Callable[[], _T]) -> _T:
    return run_locked(path / _LOCK, deadline.interval, f"saving or loading {str(path)!r}", work)

"""A segment is the folder of one buffer, or of another shared thing.

Its path never changes; a name is a link to its record.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.shm.durable import rename_if_free, write_folder
from trl_shared.shm.folder import PERSISTENT, RECORD, Folder, is_persistent, sweep
from trl_shared.shm.records import damaged, read_record, removed, write_record

MAX_NAME_BYTES = 200

# By the magic numbers of statfs.
_NETWORK_FILE_SYSTEMS = {
    0x6969: "NFS",
    0xFF534D42: "CIFS",
    0xFE534D42: "SMB",
    0x00C36400: "Ceph",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
    0x19830326: "BeeGFS",
    0x5346414F: "AFS",
}

# Writes a new segment's files, and returns its record.
CreateFiles = Callable[[Path], dict[str, Any]]
# Gets a new segment before anyone else can find it, with a hold of its own.
Fill = Callable[["Segment"], object]

_pinned: dict[Path, Folder] = {}
os.register_at_fork(after_in_child=_pinned.clear)


class Segment:
    """This process's hold on a segment. A pickle of it refers to the same segment (G6)."""

    def __init__(self, path: Path, *, is_new: bool = False) -> None:
        _check_local(path)
        try:
            self.folder = Folder(path)
            self.record = read_record(path / RECORD)
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT,
                "this buffer is gone, or is on another machine. A pickle only refers to a buffer, "
                "and an unnamed one ends with its last user; save the rows with rb.dumps(path), or "
                "give it a name. Other machines need trl_shared.rpc.connect",
                str(path),
            ) from None
        self.path = path
        self.is_new = is_new

    @classmethod
    def create(
        cls,
        create_files: CreateFiles,
        parent: str | os.PathLike[str] | None = None,
        fill: Fill = bool,
    ) -> "Segment":
        folder = _new_folder(
            create_files, _root() if parent is None else Path(parent).resolve(), None
        )
        try:
            fill(cls(folder.path, is_new=True))
            return cls(folder.path, is_new=True)
        finally:
            folder.release()

    @classmethod
    def find(cls, name: str) -> "Segment":
        while True:
            path = folder_of(name)
            try:
                return cls(path)
            except FileNotFoundError:
                # Unless the name was unlinked just now, somebody removed the folder by hand.
                if folder_of(name) == path:
                    raise damaged(_link(name), "its folder is missing") from None

    @classmethod
    def find_or_create(cls, name: str, create_files: CreateFiles, fill: Fill = bool) -> "Segment":
        link = _link(name)
        while True:
            try:
                return cls.find(name)
            except FileNotFoundError:
                folder = _new_folder(create_files, link.parent, name)
            try:
                fill(cls(folder.path, is_new=True))
                if folder.publish(link):
                    return cls(folder.path, is_new=True)
            finally:
                folder.release()

    @classmethod
    def find_on_disk(cls, parent: str | os.PathLike[str]) -> "Segment":
        return cls(persistent_in(parent))

    @classmethod
    def find_or_create_on_disk(
        cls, parent: str | os.PathLike[str], create_files: CreateFiles, fill: Fill = bool
    ) -> "Segment":
        home = Path(parent).resolve() / PERSISTENT

        def write(draft: Path) -> None:
            folder = _new_folder(create_files, draft / PERSISTENT, None)
            try:
                fill(cls(folder.path, is_new=True))
            finally:
                folder.release()

        is_new = False
        if not home.exists():
            home.parent.mkdir(0o700, parents=True, exist_ok=True)
            prefix = home.with_name(f".{PERSISTENT}-")
            is_new = write_folder(
                prefix, write, lambda draft: rename_if_free(draft / PERSISTENT, home)
            )
        return cls(persistent_in(parent), is_new=is_new)

    @property
    def is_persistent(self) -> bool:
        return is_persistent(self.path)

    @property
    def id(self) -> str:
        """The same through every hold on it, and not that of any copy of its files."""
        if not self.is_persistent:
            return self.path.name
        return f"{self.path.name}-{os.stat(self.path).st_ino}"

    @property
    def name(self) -> str | None:
        return self.record.get("name")

    def of_kind(self, kind: str) -> "Segment":
        """Itself, if it holds that. Things of all kinds have their names in one place."""
        if self.kind != kind:
            self.close()
            if not self.kind.replace(" ", "").isalpha():
                raise damaged(self.path / RECORD, "its kind")
            raise ValueError(
                f"{self.name!r} is the name of a shared {self.kind}, not of a {kind}; use another"
            )
        return self

    @property
    def kind(self) -> str:
        kind = self.record.get("kind", "buffer")
        return kind if isinstance(kind, str) else ""

    def close(self) -> None:
        self.folder.release()

    def remove(self) -> None:
        """Undoes the creation of one that has a name or is on a disk."""
        if self.is_persistent:
            remove_persistent(self.path)
        elif self.name is not None:
            unlink(self.name)

    def check_present(self) -> None:
        if not (self.path / RECORD).exists():
            raise removed(self.path) from None

    def pin(self) -> None:
        """Nobody can tell when a pickle will be opened, so its maker holds on until it ends."""
        self.check_present()
        if self.name is None and not self.is_persistent and self.path not in _pinned:
            _pinned[self.path] = Folder(self.path)

    def __reduce__(self) -> tuple[type["Segment"], tuple[Path]]:
        self.pin()
        return Segment, (self.path,)


def places_for(parent: Path, folder: str) -> list[Path]:
    """Where another process's segment may be: containers can mount one folder under two paths."""
    return [parent / folder, _root() / folder] if _folders().fullmatch(folder) else []


def persistent_in(parent: str | os.PathLike[str]) -> Path:
    """Its name is its own, so a handle on one that was removed cannot reach its successor."""
    for path in (Path(parent).resolve() / PERSISTENT).glob("trl_shared-*"):
        return path
    raise FileNotFoundError(
        errno.ENOENT,
        "this folder holds no buffer; create one with SharedReplayBuffer(max_size, path=...), or "
        "open a checkpoint with trl_shared.load",
        str(parent),
    )


def remove_persistent(path: Path) -> None:
    (path / RECORD).unlink(missing_ok=True)  # first, so that no remnant opens
    shutil.rmtree(path.parent)
    with contextlib.suppress(OSError):  # it holds other files too
        path.parent.parent.rmdir()


def all_segments(parent: Path | None = None) -> list[Path]:
    """This user's, but for those that are kept on a disk."""
    entries = sorted(os.listdir(root)) if (root := parent or _root()).is_dir() else []
    return [root / entry for entry in entries if _folders().fullmatch(entry)]


def folder_of(name: str) -> Path:
    """With no hold on it."""
    try:
        folder = read_record(link := _link(name)).get("folder")
    except FileNotFoundError:
        raise _no_such_name(link, name) from None
    if not isinstance(folder, str) or not _folders().fullmatch(folder):
        raise damaged(link, "it names no folder")
    return link.parent / folder


def lock_for(name: str) -> Path:
    """The file on which the makers of a name may take turns."""
    link = _link(name)
    return link.with_name(f"{_prefix()}lock-{name}")


def lock_on_disk(parent: str | os.PathLike[str]) -> Path:
    """The same for the makers of a segment in `parent`."""
    return Path(parent).resolve() / f".{PERSISTENT}.lock"


def unlink(name: str) -> None:
    """Removes a buffer's name. Its memory is freed once the processes attached to it let go.

    Raises:
        FileNotFoundError: no buffer has this name.

    Example:
        >>> import trl_shared
        >>> trl_shared.SharedReplayBuffer(1000, name="old-run").close()
        >>> trl_shared.unlink("old-run")
    """
    link = _link(name)
    try:
        link.unlink()
    except FileNotFoundError:
        raise _no_such_name(link, name) from None
    sweep(link.parent, _folders())


def _root() -> Path:
    return Path(os.environ.get("TRL_SHARED_DIR") or "/dev/shm").resolve()


def _prefix() -> str:
    return f"trl_shared-{os.geteuid()}-"


def _folders() -> re.Pattern[str]:
    return re.compile(_prefix() + "[0-9a-f]{32}")


def _link(name: str) -> Path:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    is_plain = name not in ("", ".", "..") and "/" not in name and name.isprintable()
    if not is_plain or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(
            f"{name[:MAX_NAME_BYTES]!r} cannot be a buffer's name; use 1 to {MAX_NAME_BYTES} "
            "bytes of printable text with no '/', such as 'run1'"
        )
    return _root() / f"{_prefix()}name-{name}"


def _no_such_name(link: Path, name: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"no buffer is named {name!r}; create it with SharedReplayBuffer(max_size, name=...), "
        "and check that all processes have the same user and TRL_SHARED_DIR",
        str(link),
    )


def _check_local(folder: Path) -> None:
    if system := _NETWORK_FILE_SYSTEMS.get(core.file_system(os.fsencode(folder))):
        raise OSError(
            errno.EOPNOTSUPP,
            f"a buffer cannot be on {system}, where machines see neither each other's atomic "
            "writes nor all locks; use a local folder for scratch_dir or TRL_SHARED_DIR, and reach "
            "it from other machines with trl_shared.rpc.serve and connect",
            str(folder),
        )


def _new_folder(create_files: CreateFiles, parent: Path, name: str | None) -> Folder:
    parent.mkdir(0o700, parents=True, exist_ok=True)
    _check_local(parent)
    sweep(parent, _folders())
    folder = Folder.make(parent / (_prefix() + secrets.token_hex(16)))
    try:
        record = {**create_files(folder.path), "folder": folder.path.name, "name": name}
        write_record(folder.path / RECORD, record)
    except BaseException:
        folder.release()
        raise
    return folder

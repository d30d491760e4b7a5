"""Small JSON files that describe a folder, and the checks that come before trusting one (G9)."""

import errno
import json
import os
from pathlib import Path
from typing import Any

MAX_RECORD_BYTES = 16 << 20


def damaged(path: Path, what: str) -> OSError:
    return OSError(
        errno.EBADMSG,
        f"the buffer's files are damaged ({what}); make a new buffer, after "
        "trl_shared.unlink(name) if this one has a name",
        str(path),
    )


def removed(path: Path) -> OSError:
    return FileNotFoundError(
        errno.ENOENT,
        "the buffer's files are damaged: they were removed while it was in use, as systemd's "
        "RemoveIPC does at logout; save what this process can still read with dumps(), and make a "
        "new buffer",
        str(path),
    )


def check_version(path: Path, record: dict[str, Any], ours: int) -> None:
    if isinstance(version := record.get("format"), int) and version > ours:
        raise OSError(
            f"the {record.get('kind', 'buffer')} in {str(path)!r} has format {version}, but this "
            f"trl_shared reads format {ours}; upgrade trl_shared"
        )


def open_own(path: Path, flags: int) -> int:
    """Opens a file or folder that belongs to this user, and follows no link to it."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    owner = os.fstat(fd).st_uid
    if owner != os.geteuid():
        os.close(fd)
        raise PermissionError(
            errno.EACCES,
            f"only the user who made a buffer (uid {owner}) can open it; run as that user",
            str(path),
        )
    return fd


def encode(record: dict[str, Any]) -> bytes:
    data = json.dumps(record).encode()
    if len(data) > MAX_RECORD_BYTES:
        raise ValueError(
            f"the keys take {len(data):,} bytes, but the limit is {MAX_RECORD_BYTES:,}; "
            "use shorter keys"
        )
    return data


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Does not truncate, so that processes which write the same record do no harm."""
    with open(open_own(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.write(encode(record))


def read_record(path: Path) -> dict[str, Any]:
    with open(open_own(path, os.O_RDONLY), "rb") as file:
        data = file.read(min(os.fstat(file.fileno()).st_size, MAX_RECORD_BYTES))
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise damaged(path, "not a JSON object")
    return record

"""Recognizes a stock TorchRL storage's folder by the file that its checkpointer leaves there."""

import contextlib
import mmap
from pathlib import Path

BUFFER_RECORD = "buffer_metadata.json"  # beside the folder, if a whole buffer was saved
TENSORS = "storage_metadata.json"
COMPRESSED = "data_indices.json"
DEFAULT_H5 = "checkpoint.h5"

_H5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_H5_LENGTH = b"\0_len\0"  # the name of one dataset, as HDF5 stores it


def marks_in(path: Path) -> list[Path]:
    """There are several if checkpointers of several kinds have saved to `path`."""
    if not path.is_dir():
        return [path] if path.suffix == ".h5" and path.is_file() else []
    return [
        file
        for file in sorted(path.iterdir())
        if file.name in (TENSORS, COMPRESSED, DEFAULT_H5) or _is_stock_h5(file)
    ]


def is_ensemble(folder: Path) -> bool:
    with contextlib.suppress(OSError), open(folder / "metadata.json", "rb") as file:
        return b'"empty_members"' in file.read(64)
    return False


def _is_stock_h5(path: Path) -> bool:
    """It may have any name. This needs no h5py, and passes over other programs' HDF5 files."""
    if path.suffix in (".json", ".memmap") or not path.is_file():
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_H5_SIGNATURE)) == _H5_SIGNATURE:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(_H5_LENGTH) >= 0
    return False

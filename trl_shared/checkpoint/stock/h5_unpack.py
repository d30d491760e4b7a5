"""A program that joins the episodes of an HDF5 checkpoint into one plain file for each column.

Its arguments are the checkpoint and an empty folder. If it cannot write there, it prints the errno.
It imports nothing of this package, so that it starts quickly.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

_EPISODE = "traj_"
_STEP_BYTES = 8 << 20


def unpack(file: Any, folder: Path) -> None:
    members = dict(_members(file))
    numbers = {int(n.removeprefix(_EPISODE)): n for n in members if n.startswith(_EPISODE)}
    columns: dict[str, list[Any]] = {}  # each one's number, dtype and shape
    for episode in range(len(numbers)):
        for key, dataset in _datasets(members.pop(numbers[episode])):
            form = [len(columns), dataset.dtype.str, [0, *dataset.shape[1:]]]
            number, dtype, shape = columns.setdefault(key, form)
            if (dtype, shape[1:]) != (dataset.dtype.str, list(dataset.shape[1:])):
                raise ValueError(f"the episodes of {key!r} differ in dtype or shape")
            step = _STEP_BYTES // max(1, math.prod(shape[1:]) * dataset.dtype.itemsize) + 1
            for start in range(0, len(dataset), step):
                _append(folder / str(number), dataset[start : start + step].tobytes())
            shape[0] += len(dataset)
    record = {
        "columns": [(key, dtype, shape) for key, (_, dtype, shape) in columns.items()],
        "notes": {name: dataset[()].tolist() for name, dataset in members.items()},
    }
    _append(folder / "record.json", json.dumps(record).encode())


def _members(group: Any) -> Iterator[tuple[str, Any]]:
    """HDF5 can refer to other files, which a checkpoint has no reason to."""
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{name!r} is a link")
        if isinstance(member := group[name], h5py.Dataset):
            if member.external or member.is_virtual or member.dtype.kind not in "biufc":
                raise ValueError(f"{name!r} is not numbers that this file holds")
            if member.size and not member.id.get_storage_size():
                raise ValueError(f"{name!r} was never written")
        yield name, member


def _datasets(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, member in _members(group):
        if isinstance(member, h5py.Group):
            yield from _datasets(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def _append(path: Path, data: bytes) -> None:
    try:
        with open(path, "ab") as file:
            file.write(data)
    except OSError as error:
        print(error.errno)
        raise


if __name__ == "__main__":
    with h5py.File(sys.argv[1], "r", locking=False) as checkpoint:
        unpack(checkpoint, Path(sys.argv[2]))

"""Saves to a folder or a state dict, and opens either, whether we or TorchRL wrote it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trl_shared.checkpoint import files
from trl_shared.checkpoint.checkpoint import Checkpoint, Progress, no_progress
from trl_shared.checkpoint.read import open_own
from trl_shared.checkpoint.save import save
from trl_shared.checkpoint.stock import state_dict
from trl_shared.checkpoint.stock.folder import open_folder
from trl_shared.checkpoint.stock.hints import NO_HINTS, Hints
from trl_shared.ring.interface import Store
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import Deadline

PathLike = str | os.PathLike[str]
# What is saved beside the rows: a handle's state, and the defaults for a new buffer.
Extras = tuple[bytes, dict[str, Any]]

_KEY = "trl_shared"

_T = TypeVar("_T")


def extras_of(store: Store) -> Extras:
    """For a saver that is no buffer."""
    return b"", {"dim_extend": None} | store.defaults


def dump(
    rows: Rows,
    path: PathLike,
    extras: Callable[[], Extras],
    deadline: Deadline,
    progress: Progress = no_progress,
) -> None:
    rows.store.counts()  # refuses a closed handle
    files.replace(Path(path).absolute(), deadline, lambda to: save(rows, to, *extras(), progress))


def to_state_dict(rows: Rows, extras: Extras) -> dict[str, Any]:
    save(rows, target := files.MemoryFiles(), *extras)
    return {_KEY: target.tensors()}


def open_state_dict(state: dict[str, Any], labelled: bool, hints: Hints = NO_HINTS) -> Checkpoint:
    if _KEY in state:
        return open_own(files.MemoryFiles(state[_KEY]))
    try:
        return state_dict.open_state_dict(state, labelled, hints)
    except KeyError as error:
        problem = "this is not what a buffer's state_dict() returned; pass all of that"
        raise KeyError(f"{problem} ({error})") from None


def read_checkpoint(
    path: PathLike,
    labelled: bool,
    deadline: Deadline | None,
    use: Callable[[Checkpoint], _T],
    hints: Hints = NO_HINTS,
) -> _T:
    def open_and_use(found: files.FolderFiles) -> _T:
        return use(open_own(found) if found.is_own else open_folder(found, labelled, hints))

    return files.read(Path(path).absolute(), deadline, open_and_use)

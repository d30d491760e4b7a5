"""`dumps`, `loads` and their twins for state dicts, for a buffer and for a bare storage."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from trl_shared._threads import on_one_thread
from trl_shared.replay.checkpoints import reading, stock, stores
from trl_shared.replay.checkpoints.restoring import restore
from trl_shared.replay.checkpoints.saving import save
from trl_shared.replay.checkpoints.source import Progress, Source, quietly
from trl_shared.replay.rows import Rows
from trl_shared.replay.support import unsupported
from trl_shared.ring.deadline import Deadline

PathLike = str | os.PathLike[str]

_KEY = "trl_shared"

_T = TypeVar("_T")


class Checkpointed:
    """It comes before TorchRL's class among the bases."""

    _rows: Rows

    def _own_state(self) -> tuple[bytes, dict[str, Any]]:
        """What is saved beside the rows: the handle's state, and the defaults for a new buffer."""
        return b"", {"dim_extend": None} | self._rows.ring.defaults

    def dumps(self, path: PathLike, *, timeout: float | None = None) -> None:
        """Saves the rows, priorities and counts to a folder on this machine, while writers go on.

        The checkpoint that is there stays whole until the new one is on the disk.

        Args:
            timeout: seconds to wait for another process that is saving or loading that folder.
        """
        self._dump(path, Deadline(timeout), quietly)

    def _dump(self, path: PathLike, deadline: Deadline, progress: Progress) -> None:
        self._rows.ring.state()  # refuses a closed handle
        self._check_not_loading()

        def write(store: stores.Store) -> None:
            save(self._rows, store, *self._own_state(), progress)

        stores.replace(Path(path).absolute(), deadline, write)

    def _check_not_loading(self) -> None:
        if self._rows.loading_thread == threading.get_ident():
            raise RuntimeError(
                "this call has interrupted a load, so it would save only part of the rows; the "
                "checkpoint that is being loaded is still whole, so skip the save"
            )

    def loads(self, path: PathLike, *, timeout: float | None = None) -> None:
        """Replaces the rows, for every process, by those that this or a stock buffer saved.

        A checkpoint that is damaged, or has other keys, is refused with nothing changed.
        """
        rows = self._rows
        try:
            rows.loading_thread = threading.get_ident()
            read_checkpoint(path, rows.labelled, Deadline(timeout), self._restore)
        finally:
            rows.loading_thread = None

    def _restore(self, source: Source) -> None:
        on_one_thread(lambda: restore(self._rows, source))

    def register_save_hook(self, hook: object) -> NoReturn:
        raise unsupported("a checkpoint hook", "use compress=, or a transform")

    register_load_hook = register_save_hook

    def state_dict(self) -> dict[str, Any]:
        """What `dumps` would write, as tensors of bytes."""
        self._check_not_loading()
        save(self._rows, store := stores.InMemory(), *self._own_state())
        return {_KEY: store.tensors()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `loads`."""
        rows = self._rows
        try:
            rows.loading_thread = threading.get_ident()
            self._restore(_open_state_dict(state_dict, rows.labelled))
        finally:
            rows.loading_thread = None


def _open_state_dict(state: dict[str, Any], labelled: bool) -> Source:
    if _KEY in state:
        return reading.open_own(stores.InMemory(state[_KEY]))
    problem = "this is not what a buffer's state_dict() returned; pass all of that"
    if "_writer" not in state:
        raise KeyError(problem)
    try:
        return stock.open_state_dict(state, labelled)
    except KeyError as error:
        raise KeyError(f"{problem} ({error})") from None


def read_checkpoint(
    path: PathLike, labelled: bool, deadline: Deadline, use: Callable[[Source], _T]
) -> _T:
    def open_and_use(store: stores.InFolder) -> _T:
        is_own = (store.folder / stores.MANIFEST).exists()
        return use(reading.open_own(store) if is_own else stock.open_folder(store, labelled))

    return stores.read(Path(path).absolute(), deadline, open_and_use)

"""`dumps`, `loads` and their twins for state dicts, for a buffer and for a bare storage."""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torchrl.data import Storage, TensorStorageCheckpointer

from trl_shared.checkpoint.access import (
    Extras,
    PathLike,
    dump,
    extras_of,
    open_state_dict,
    read_checkpoint,
    to_state_dict,
)
from trl_shared.checkpoint.checkpoint import Checkpoint
from trl_shared.checkpoint.restore import restore
from trl_shared.checkpoint.stock.hints import Hints
from trl_shared.layout.keys import as_key
from trl_shared.replay.compat.unsupported import unsupported
from trl_shared.ring.schema import Settings
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import Deadline
from trl_shared.tensors.threads import on_one_thread

# The loads that are under way, each by its rows and its thread.
_loading: set[tuple[Rows, int]] = set()
# The handles that have been told that their checkpointer does not save.
_warned: weakref.WeakSet[Rows] = weakref.WeakSet()


class Checkpointed:
    """It comes before TorchRL's class among the bases."""

    @property
    def _trl_shared_rows(self) -> Rows:
        raise NotImplementedError

    @property
    def _trl_shared_checkpointer(self: Any) -> Any:
        return (self if isinstance(self, Storage) else self.storage).checkpointer

    def _trl_shared_extras(self) -> Extras:
        return extras_of(self._trl_shared_rows.store)

    def _trl_shared_restore(self, source: Checkpoint) -> None:
        on_one_thread(lambda: restore(self._trl_shared_rows, source))

    def dumps(self, path: PathLike, *, timeout: float | None = None) -> None:
        """Saves the rows, priorities and counts to a folder on this machine, while writers go on.

        The checkpoint that is there stays whole until the new one is on the disk.

        Only `storage/` in the folder is replaced. Prefetched batches, and the steps that an n-step
        transform holds, are not saved. If writers overtake the copy, it starts again with fewer of
        the oldest rows. A signal handler may call this, even during another save. Where `flock`
        fails, as on some clusters, saves do not wait for each other, the last to finish wins, and a
        load whose checkpoint is replaced raises `OSError`.

        Args:
            timeout: seconds to wait for another process that is saving or loading that folder.
        """
        _check_not_loading(rows := self._trl_shared_rows)
        dump(rows, path, self._trl_shared_extras, Deadline(timeout))
        _warn_if_unused(rows, self._trl_shared_checkpointer)

    def loads(self, path: PathLike, *, timeout: float | None = None) -> None:
        """Replaces the rows, for every process, by those that this or a stock buffer saved.

        A checkpoint that is damaged, or has other keys, is refused with nothing changed.

        - A full buffer of the same size keeps its slots. Otherwise rows start at slot 0, and a
          smaller buffer keeps the newest. Earlier indices go stale, and no later step joins a saved
          episode.
        - Saved counts are moved to the nearest that this buffer's limit allows.
        - Readers see the buffer fill, and writers' rows mix in. A load that fails midway leaves the
          oldest rows.
        - A queue gets only the unconsumed rows. Pause its writers first: if they fill it, the load
          raises `TimeoutError`.
        - All shards are in one checkpoint, which loads into any number of them; a queue needs the
          same number. A buffer that is too small keeps the last shards' rows.
        """
        rows, deadline = self._trl_shared_rows, Deadline(timeout)
        use, hints = self._trl_shared_restore, _hints(rows, self._trl_shared_checkpointer)
        _load(rows, lambda: read_checkpoint(path, rows.labelled, deadline, use, hints))

    def state_dict(self) -> dict[str, Any]:
        """What `dumps` would write, as tensors of bytes."""
        _check_not_loading(rows := self._trl_shared_rows)
        return to_state_dict(rows, self._trl_shared_extras())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `loads`."""
        rows = self._trl_shared_rows
        use, hints = self._trl_shared_restore, _hints(rows, None)
        _load(rows, lambda: use(open_state_dict(state_dict, rows.labelled, hints)))

    def register_save_hook(self, hook: object) -> NoReturn:
        raise unsupported("a checkpoint hook", "use compress=, or a transform")

    register_load_hook = register_save_hook


def hints_of(checkpointer: Any, ndim: int | None, settings: Settings) -> Hints:
    """A checkpointer never runs here, but its settings tell how a stock one like it saved."""
    found = {}
    for hook in getattr(checkpointer, "_load_hooks", ()):
        for name in ("done_keys", "reward_keys"):
            if hasattr(hook, name):
                found[name] = [key for key in map(as_key, getattr(hook, name)) if key]
    h5_file = str(getattr(checkpointer, "checkpoint_file", Hints().h5_file))
    return Hints(ndim, (), settings, found.get("done_keys"), found.get("reward_keys"), h5_file)


def _hints(rows: Rows, checkpointer: Any) -> Hints:
    keys = [leaf.key for leaf in rows.known_layout.leaves] if rows.known_layout else []
    settings = rows.store.settings
    return hints_of(checkpointer, settings.ndim, settings)._replace(keys=keys)


def _warn_if_unused(rows: Rows, checkpointer: Any) -> None:
    """It follows the save, so that a filter that makes warnings errors costs no checkpoint."""
    is_default = type(checkpointer) is TensorStorageCheckpointer and not checkpointer._save_hooks
    if not is_default and rows not in _warned:
        _warned.add(rows)
        warnings.warn(
            f"a shared buffer saves in trl_shared's own format, so its "
            f"{type(checkpointer).__name__} was not used; leave checkpointer= out, and for smaller "
            "checkpoints pass compress=",
            stacklevel=3,
        )


def _load(rows: Rows, load: Callable[[], None]) -> None:
    key = rows, threading.get_ident()
    try:
        _loading.add(key)
        load()
    finally:
        _loading.discard(key)


def _check_not_loading(rows: Rows) -> None:
    if (rows, threading.get_ident()) in _loading:
        raise RuntimeError(
            "this call has interrupted a load, so it would save only part of the rows; the "
            "checkpoint that is being loaded is still whole, so skip the save"
        )

"""Makes `torch.save` keep a buffer's rows, where every other pickle only refers to them."""

import inspect
import warnings
from typing import Any

from trl_shared.checkpoint import files
from trl_shared.checkpoint.read import open_own
from trl_shared.checkpoint.restore import fill_new_ring
from trl_shared.checkpoint.save import save
from trl_shared.ring.interface import Ring, Store
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.sharded.shard_set import ShardSet
from trl_shared.rows.rows import Rows


def is_in_torch_save() -> bool:
    return _is_called_by("save")


def _is_called_by(function: str) -> bool:
    """A pickler does not tell an object who it works for, so only the call stack can."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        if module == "torch.serialization" and frame.f_code.co_name == function:
            return True
    return False


def holds_rows(store: Store) -> bool:
    """Whether `torch.save` copies the rows: nothing could find an unnamed ring again."""
    return any(shard.name is None and not shard.is_persistent for shard in store.rings)


def saved_form(store: Store) -> Any:
    """What to pickle in the store's place."""
    if not holds_rows(store):
        if names := [shard.name for shard in store.rings if not shard.is_persistent]:
            warnings.warn(
                f"torch.save keeps only a handle on the buffer {names[0]!r}, whose rows are in "
                "memory until a reboot or unlink(); save them with rb.dumps(path), or save "
                "rb.state_dict()",
                stacklevel=2,
            )
        return store
    shards = [_Call(restore_ring, _tensors_of(shard)) for shard in store.rings]
    return shards[0] if len(shards) == 1 else _Call(ShardSet, shards)


def restore_ring(tensors: dict[str, Any]) -> LocalRing:
    """Saved files name this function."""
    source = open_own(files.MemoryFiles(tensors))
    return LocalRing.open(
        source.settings, defaults=source.defaults, fill=lambda ring: fill_new_ring(ring, source)
    )


def _tensors_of(ring: Ring) -> dict[str, Any]:
    save(Rows(ring), target := files.MemoryFiles(), b"", ring.defaults)
    if _is_called_by("_legacy_save"):  # that format fills tensors only after unpickling
        return {name: tensor.numpy() for name, tensor in target.tensors().items()}
    return target.tensors()


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

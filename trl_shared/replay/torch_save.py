"""Makes `torch.save` keep a buffer's rows, where every other pickle only refers to them."""

import inspect
import warnings
from typing import Any

from trl_shared.replay.checkpoints import reading, stores
from trl_shared.replay.checkpoints.saving import save
from trl_shared.replay.opening import fill_new_ring
from trl_shared.replay.rows import Rows
from trl_shared.ring.base import AnyRing
from trl_shared.ring.ring import Ring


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


def holds_rows(ring: AnyRing) -> bool:
    """Whether `torch.save` copies the rows: nothing could find an unnamed ring again."""
    return any(shard.name is None and not shard.is_on_disk for shard in ring.shards)


def saved_form(ring: AnyRing) -> Any:
    """What to pickle in the ring's place."""
    if not holds_rows(ring):
        if names := [shard.name for shard in ring.shards if not shard.is_on_disk]:
            warnings.warn(
                f"torch.save keeps only a handle on the buffer {names[0]!r}, whose rows are in "
                "memory until a reboot or unlink(); save them with rb.dumps(path), or save "
                "rb.state_dict()",
                stacklevel=2,
            )
        return ring
    shards = [_Call(restore_ring, _tensors_of(shard)) for shard in ring.shards]
    return shards[0] if len(shards) == 1 else _Call(type(ring), shards)


def restore_ring(tensors: dict[str, Any]) -> Ring:
    """Saved files name this function."""
    source = reading.open_own(stores.InMemory(tensors))
    return Ring.open(
        source.settings, defaults=source.defaults, fill=lambda ring: fill_new_ring(ring, source)
    )


def _tensors_of(ring: AnyRing) -> dict[str, Any]:
    save(Rows(ring), store := stores.InMemory(), b"", ring.defaults)
    if _is_called_by("_legacy_save"):  # that format fills tensors only after unpickling
        return {name: tensor.numpy() for name, tensor in store.tensors().items()}
    return store.tensors()


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

"""`SharedReplayBuffer`, and attaching to one by name."""

import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from trl_shared.replay import indexing
from trl_shared.replay.layout import LABELS
from trl_shared.replay.storage import SharedStorage, open_ring
from trl_shared.replay.support import unsupported
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.replay.values import Key
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.ring import Ring
from trl_shared.shm.segment import Segment

_Fields = Sequence[str | Key]

_WITHOUT_EFFECT = ("existsok", "shared_init", "auto_cleanup")
_RATE_LIMIT = ("samples_per_insert", "min_size", "tolerance")


class SharedReplayBuffer(SharedTensorDictBuffer):
    """A `TensorDictReplayBuffer` on a `SharedStorage`, with the keywords of both.

    Args:
        fields: keys for the items of tuples, which `add` and `extend` then take. Whoever
            attaches gets the same fields, unless they pass their own.

    Example:
        >>> import numpy as np
        >>> from trl_shared import SharedReplayBuffer
        >>> rb = SharedReplayBuffer(1000, fields=("state", "reward"), batch_size=4)
        >>> rb.extend([(np.zeros(3), 1.0), (np.ones(3), 0.5)])
        tensor([0, 1])
        >>> rb.sample()["state"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        max_size: int,
        *,
        name: str | None = None,
        path: str | os.PathLike[str] | None = None,
        ndim: int = 1,
        compress: Any = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = "cpu",
        fields: _Fields | None = None,
        **kwargs: Any,
    ) -> None:
        for keyword in _WITHOUT_EFFECT:
            kwargs.pop(keyword, None)
        defaults = {"fields": _checked_fields(fields), "dim_extend": kwargs.get("dim_extend")}

        def storage(name: str | None) -> SharedStorage:
            arguments = max_size, name, path, ndim, compress, scratch_dir, device
            return SharedStorage._on(open_ring(*arguments, defaults))

        # A name outlives this call, so it is made only once every keyword has passed (G5).
        self._build(storage(None), fields, kwargs)
        if name is not None:
            self.set_storage(storage(name), self._collate_fn).close()
            self._take_defaults(fields, kwargs)

    def _build(
        self, storage: SharedStorage, fields: _Fields | None, kwargs: dict[str, Any]
    ) -> None:
        try:
            for keyword in _RATE_LIMIT:
                if kwargs.pop(keyword, None) is not None:
                    raise unsupported(f"{keyword}=", "pace the processes by rb.stats()")
            super().__init__(storage=storage, **kwargs)
            self._take_defaults(fields, kwargs)
        except BaseException:
            storage.close()
            raise

    def _take_defaults(self, fields: _Fields | None, kwargs: dict[str, Any]) -> None:
        """What says how to read a batch is the creator's, unless this process says otherwise."""
        stored = self._rows.ring.segment.record["defaults"]
        self._fields = _checked_fields(stored.get("fields") if fields is None else fields)
        if kwargs.get("dim_extend") is None and stored.get("dim_extend") is not None:
            self._dim_extend = stored["dim_extend"]


def attach(
    name: str | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    readonly: bool = False,
    fields: _Fields | None = None,
    **kwargs: Any,
) -> SharedReplayBuffer:
    """Opens a buffer that some process of this user has named.

    Args:
        timeout: seconds to wait for the name to appear.
        readonly: make every write through this handle raise `PermissionError`.
        kwargs: the keywords that belong to one process: `batch_size`, `sampler`, `transform`...

    Raises:
        FileNotFoundError: no buffer has this name.

    Example:
        >>> import trl_shared
        >>> rb = trl_shared.SharedReplayBuffer(1000, name="run1")
        >>> _ = rb.add({"reward": 1.0})
        >>> len(trl_shared.attach("run1", batch_size=4))
        1
        >>> trl_shared.unlink("run1")
    """
    if path is not None:
        raise unsupported("path=", "use a name")
    if name is None:
        raise TypeError("attach() needs the name that the buffer was made with")
    deadline = Deadline(0 if timeout is None else timeout)
    while True:
        try:
            segment = Segment.find(name)
            break
        except FileNotFoundError:
            if not (nap := deadline.nap()):
                raise
            time.sleep(nap)
    buffer = SharedReplayBuffer.__new__(SharedReplayBuffer)
    buffer._build(SharedStorage._on(Ring(segment, readonly)), fields, kwargs)
    return buffer


def _checked_fields(fields: Any) -> tuple[str | Key, ...] | None:
    if fields is None:
        return None
    items = fields if isinstance(fields, list | tuple) else ()
    keys = [indexing.as_key(tuple(item) if isinstance(item, list) else item) for item in items]
    paths = [key for key in keys if key]
    if not paths or len(set(paths)) != len(keys):
        raise ValueError(
            f"fields must be distinct keys, such as ('state', ('next', 'state')), not {fields!r}"
        )
    if reserved := {path[0] for path in paths} & set(LABELS):
        raise ValueError(f"the buffer itself sets {sorted(reserved)}; give that field another name")
    return tuple(path[0] if len(path) == 1 else path for path in paths)

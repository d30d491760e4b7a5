"""`ReplayBuffer`, and attaching to one by name."""

import contextlib
import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from trl_shared.layout.forms import JAGGED, STACK, RaggedForm
from trl_shared.layout.keys import Key, as_key
from trl_shared.layout.priorities import REDUCTIONS
from trl_shared.layout.settings import Wanted
from trl_shared.layout.tuples import checked_fields, name_row, name_rows
from trl_shared.numpy.backend import NUMPY
from trl_shared.numpy.rows import ArrayRows
from trl_shared.ring import notebook, queues, stats
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import Limit
from trl_shared.ring.local.opening import Opener, find
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import draw_when_ready
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import Deadline

_Path = str | os.PathLike[str]


class Handle:
    """The keywords that belong to one process, as `ReplayBuffer` describes them."""

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        fields: Sequence[str | Key] | None = None,
        priority_key: Any = None,
        dim_extend: int | None = None,
        generator: Any = None,
        ragged_as: str = STACK,
        padding_side: str = "right",
        padding_value: Any = 0,
        **others: Any,
    ) -> None:
        if others:
            raise TypeError(
                f"trl_shared.numpy takes no {', '.join(others)} here; give samplers, transforms "
                "and checkpoints to a SharedReplayBuffer, and settings to whoever makes the buffer"
            )
        if ragged_as == JAGGED:
            raise ValueError('NumPy has no jagged arrays; pass ragged_as="padded" or "stack"')
        if not (generator is None or hasattr(generator, "integers")):
            raise TypeError(f"generator must be one of np.random.default_rng(), not {generator!r}")
        if not (priority_key is None or as_key(priority_key)):
            raise TypeError(f'priority_key must be a key, such as "td_error", not {priority_key!r}')
        if dim_extend is not None:
            dim_extend = whole_number("dim_extend", dim_extend, 0, MAX_SIZE)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1, MAX_SIZE)
        self.batch_size, self.generator = batch_size, generator
        self.form = RaggedForm.checked(ragged_as, padding_side, padding_value)
        # How to read a batch. Whoever attaches gets the creator's.
        self.defaults = {
            "fields": checked_fields(fields),
            "dim_extend": dim_extend,
            "priority_key": priority_key,
        }


class ReplayBuffer:
    """A `SharedReplayBuffer` that takes and gives NumPy arrays. Both kinds can use one buffer.

    Passing it to another process shares it. It has `SharedReplayBuffer`'s settings, and these:

    Args:
        batch_size, fields, priority_key, dim_extend, padding_side, padding_value: as there.
        ragged_as: "stack" for arrays of objects, or "padded".
        generator: one of NumPy's, to repeat the draws. Its copies in other processes repeat them.

    A sample is nested dicts of arrays, with text as arrays of objects. A "td_error" in a write is
    the row's priority.

    Example:
        >>> import numpy as np
        >>> import trl_shared.numpy as shared
        >>> rb = shared.ReplayBuffer(1000)
        >>> rb.extend({"observation": np.zeros((2, 3)), "next": {"reward": [1.0, 0.5]}})
        array([0, 1])
        >>> rb.sample(4)["observation"].shape
        (4, 3)
    """

    def __init__(
        self,
        max_size: int,
        *,
        name: str | None = None,
        path: _Path | None = None,
        ndim: int | None = None,
        dedup: Any = None,
        compress: Any = None,
        ragged: Any = None,
        heap_size: int | None = None,
        new_keys: str | None = None,
        optional: Any = None,
        dtypes: Any = None,
        force: bool = False,
        exclusive: bool = False,
        timeout: float | None = None,
        scratch_dir: _Path | None = None,
        samples_per_insert: float | None = None,
        min_size: int | None = None,
        tolerance: float | None = None,
        consume_after_n_samples: int | None = None,
        **kwargs: Any,
    ) -> None:
        stored = {"dedup": dedup, "compress": compress, "ragged": ragged, "heap_size": heap_size}
        keys = {"new_keys": new_keys, "optional": optional, "dtypes": dtypes}
        wanted, handle = Wanted.of(NUMPY, max_size, ndim=ndim, **stored, **keys), Handle(**kwargs)
        uses, rate = consume_after_n_samples, (samples_per_insert, min_size, tolerance)
        queue = {} if uses is None else {"queue_size": True, "uses": uses}
        limit = Limit.checked(wanted.settings, *rate, **queue)
        limit.check_usual_sample(handle.batch_size or 1)
        opener = Opener(name, path, scratch_dir, force, exclusive, timeout=timeout)
        self._use(opener.open(wanted, handle.defaults, limit), handle)

    @classmethod
    def _on(cls, store: Store, handle: Handle) -> "ReplayBuffer":
        buffer = cls.__new__(cls)
        buffer._use(store, handle)
        return buffer

    def _use(self, store: Store, handle: Handle) -> None:
        self._store, self._handle, self._streams = store, handle, Streams()
        self._rows = ArrayRows(store, not store.defaults.get("is_plain"), handle.form)
        own = {key: value for key, value in handle.defaults.items() if value is not None}
        found = store.defaults | own
        self._fields, time_dim = checked_fields(found.get("fields")), found.get("dim_extend")
        self._has_lanes = store.settings.ndim > 1
        self._time_dim = store.settings.ndim - 1 if time_dim is None else time_dim
        key, reduction = found.get("priority_key") or "td_error", found.get("reduction")
        reduction = reduction if reduction in list(REDUCTIONS) else "max"
        self._priority_key = key if isinstance(key, str) else tuple(key), reduction, True
        with contextlib.ExitStack() as on_error:
            on_error.callback(store.close)
            _ = self._rows.known_layout  # so that damage shows on opening
            on_error.pop_all()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self._store, self._handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayBuffer":
        """An independent buffer with the same rows."""
        from trl_shared.ring.local.clone import clone
        from trl_shared.ring.sharded.shard_set import join

        twin = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(self.__getstate__() | {"_store": None}, memo)
        twin.__setstate__(state | {"_store": join(list(map(clone, self._store.rings)))})
        return twin

    # Writing

    def add(self, data: Any, *, timeout: float | None = None) -> Any:
        """Writes one row, as a dict or with `fields` a tuple. Returns its index."""
        row = data if self._fields is None else name_row(self._fields, data)
        slot = self._rows.append(row, False, 0, timeout, self._streams, self._priority_key)
        if self._has_lanes:
            return self._per_transition(slot[None])
        # As in TorchRL, a row that ranks too low has no index.
        return None if (index := int(slot)) < 0 and self._store.is_ranked else index

    def extend(
        self, data: Any, *, update_priority: bool | None = None, timeout: float | None = None
    ) -> Any:
        """Writes a batch atomically, and returns its indices.

        Args:
            data: a dict of arrays or a list of rows; with `fields`, also a tuple of arrays.
            update_priority: False to give the rows the running maximum, not their "td_error".
            timeout: seconds to wait for room under a rate limit or in a queue.
        """
        rows = data if self._fields is None else name_rows(self._fields, data)
        key = (*self._priority_key[:2], False) if update_priority is False else self._priority_key
        slots = self._rows.append(rows, True, self._time_dim, timeout, self._streams, key)
        return self._per_transition(slots) if self._has_lanes else slots

    def _per_transition(self, slots: Any) -> Any:
        if not slots.size:
            return np.empty((0, self._store.settings.ndim), np.int64)
        lanes = self._rows.layout.lane_count
        found = self._rows.coordinates(np.tile(np.arange(lanes), len(slots)))
        found[:, 0] = slots.repeat(lanes)
        return found

    def end_streams(self) -> None:
        """The next rows that this handle writes continue no earlier episode."""
        self._streams.end()

    def flush(self, timeout: float | None = None) -> None:
        """Returns once every write so far is in the buffer, and with `path=` on the disk."""
        deadline = Deadline(timeout)
        self._store.flush(timeout)
        self._store.persist(deadline.left())

    # Reading

    def sample(
        self, batch_size: int | None = None, *, wait: bool = False, timeout: float | None = None
    ) -> Any:
        """Draws rows uniformly, or takes a queue's next, with "index" and "index_generation".

        With `wait`, sleeps until some process has written enough.
        """
        handle = self._handle
        if (size := handle.batch_size if batch_size is None else batch_size) is None:
            raise RuntimeError("batch_size not specified; pass it to this call or to the buffer")
        size = whole_number("batch_size", size, 0, MAX_SIZE)
        if handle.generator is None:
            seed = int.from_bytes(os.urandom(7), "little")
        else:
            seed = int(handle.generator.integers(1 << 56))
        draw = partial(self._rows.draw, size, seed)
        return draw_when_ready(self._store, size, draw, wait, timeout)

    def __len__(self) -> int:
        """The transitions of all processes; in a queue, those that are left."""
        store = self._store
        return queues.length(store) if store.is_queue else store.transitions(store.size())

    @property
    def write_count(self) -> int:
        """The rows that all processes have written."""
        return self._store.counts().written

    @property
    def transport(self) -> str:
        """How this handle reaches the rows: "shm" or "network"."""
        return self._store.transport

    def stats(self) -> dict[str, Any]:
        """Counts over all processes."""
        return stats.stats(self._store)

    # Its end

    def shutdown(self) -> None:
        """Ends the run for every process: waiters wake with an error, and writes are refused."""
        self._store.shutdown()

    def close(self) -> None:
        """Detaches this handle. Other processes go on."""
        self._rows.index = None
        self._store.close()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        size = "closed" if self._store.closed else f"len={len(self)}"
        return f"{type(self).__name__}({size}, name={self._store.name!r})"

    def _repr_html_(self) -> str | None:
        return notebook.as_html(type(self).__name__, self._store)


def attach(
    name: str | None = None,
    *,
    path: _Path | None = None,
    timeout: float | None = None,
    readonly: bool = False,
    force: bool = False,
    **kwargs: Any,
) -> ReplayBuffer:
    """As `trl_shared.attach`. The other keywords are those of `ReplayBuffer` for one process.

    Example:
        >>> import trl_shared
        >>> learner = trl_shared.SharedReplayBuffer(1000, name="run1")
        >>> trl_shared.numpy.attach("run1").add({"reward": 1.0})
        0
        >>> learner.sample(2)["reward"]
        tensor([1., 1.])
        >>> trl_shared.unlink("run1")
    """
    handle = Handle(**kwargs)
    return ReplayBuffer._on(find(name, path, timeout, readonly, force), handle)

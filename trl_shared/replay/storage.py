"""The TorchRL storage whose rows every process shares."""

import copy
import itertools
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from tensordict import MemoryMappedTensor, is_tensor_collection
from torch import Tensor
from torch.utils.data import get_worker_info
from torchrl.data import ReplayBuffer, TensorStorage

from trl_shared.layout import late
from trl_shared.layout.layout import BatchForm
from trl_shared.layout.settings import Wanted
from trl_shared.replay.class_swap import adopt, adopt_at_construction, warn_if_made_after_copying
from trl_shared.replay.compat.ray_actors import forward_actor_methods
from trl_shared.replay.options import HandleOptions
from trl_shared.replay.persistence import torch_save
from trl_shared.replay.persistence.methods import Checkpointed
from trl_shared.replay.persistence.opening import Opener
from trl_shared.replay.samplers.epochs import ALONE
from trl_shared.ring import notebook
from trl_shared.ring.errors import Conflict
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import Limit
from trl_shared.ring.local.clone import clone
from trl_shared.ring.sharded.shard_set import join
from trl_shared.rows import edits, indexing
from trl_shared.rows.backend import TORCH
from trl_shared.rows.containers import build
from trl_shared.rows.rows import Rows
from trl_shared.rows.tensordict_private import tree_map
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU


class SharedStorage(Checkpointed, TensorStorage):
    """A storage that any number of processes on one machine write and read at once.

    The first write of a key, in any process, fixes its shape and dtype. Passing the storage, or
    a buffer that holds it, to another process shares it; `copy.deepcopy` copies it. Reads
    return copies, so changing what `rb[:]` returned does not change the buffer.

    With a name or a path, settings that are left out take the stored values.

    Args:
        max_size: how many transitions it holds before the oldest are overwritten.
        name: opens this user's buffer of that name, or creates it. It then lasts until
            `trl_shared.unlink(name)` or a reboot; with no name, until its last user ends.
        ndim: how many leading dimensions of the data count as transitions, as in TorchRL; 1
            by default.
        scratch_dir: where an unnamed buffer's files go, instead of `/dev/shm`.
        device: where this handle's reads arrive. The rows stay in shared memory, and data may
            come from any device.
        path: opens the buffer in this folder, or creates it. It may be on a disk and larger than
            memory, and lasts until you remove it.
        min_size: no process can sample until so many transitions have been written, and
            `sample(wait=True)` waits for them. For a rate limit too, use `SharedReplayBuffer`.
        force: open it even though a power cut may have torn its rows.
        exclusive: raise `FileExistsError` if the name or the path is taken.
        resume_from: the folder that `dumps` saves to. If there is no buffer of this name or path,
            that checkpoint is loaded, or if nothing was ever saved there, the buffer starts empty.
            One that the last run shut down becomes writable again.
        timeout: seconds to wait for another process that is loading this buffer.
        dedup: keys whose equal frames are stored once, each with the dimension of its stack, as in
            `{"pixels": -3}`; or a list of keys whose whole value is one frame. A key covers
            `("next", key)` and `"next_" + key` too. Rows come back bit for bit.
        compress: keys whose tensors are stored compressed, with no loss.
        ragged: keys whose tensors vary in size, or True for all that have a dimension. A first
            write that is a nested tensor, or a lazy stack of different shapes, needs no keyword.
        ragged_as: how this handle reads those: as a lazy "stack", "padded" or "jagged".
        padding_side, padding_value: "right" or "left"; and a number, or a dict of them by key.
        rank, world_size: this handle's place among learners that divide each epoch.
        heap_size: the bytes that text, ragged tensors, frames and compressed values may take before
            the oldest rows are evicted. By default they take what `max_size` rows need.
        new_keys: what a key that the buffer lacks does. "add", the default, gives it a column,
            with one warning; rows written without the key read as zeros, or None for text.
            "ignore" drops it with one warning, and "error" raises `KeyError`.
        optional: keys of the first write that later writes may lack.
        dtypes: columns' dtypes by key. `object` stores the whole value as one non-tensor value.
        existsok, compilable, shared_init, auto_cleanup, consolidated, cleanup_memmap: accepted as
            the keywords of TorchRL's lazy storages, and have no effect.

    **Ragged tensors.** `ragged=True` leaves out scalars, the keys of `dedup` and `compress`, and
    the flags and ids of episodes. Boolean masks are padded with False unless a dict of
    `padding_value` names them. A padded batch has one length for each row, or one for each
    dimension if others than the first vary. Agents whose keys differ need `optional`.

    **With a `heap_size`:**

    - The first eviction warns, and `stats()` has "evicted_rows" and "heap_bytes". Writes in
      progress come on top of the bound.
    - The rows that are left need not start at slot 0. A slice, a mask or a negative index counts
      those rows. Any other index is a slot, and an empty one raises `IndexError`.
    - A queue evicts only rows that were taken. Its writers wait, and an edit that would not fit
      raises `ValueError`, as does any batch that is larger than the bound.
    - Values that edits have replaced count for at most a 32nd of the bound. With no bound, they can
      take up to one and a half times as much again as the live values.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import TensorDictReplayBuffer
        >>> from trl_shared import SharedStorage
        >>> rb = TensorDictReplayBuffer(storage=SharedStorage(1000), batch_size=4)
        >>> _ = rb.extend(TensorDict(observation=torch.randn(10, 3), batch_size=[10]))
        >>> rb.sample()["observation"].shape
        torch.Size([4, 3])
    """

    device = CPU  # of the rows, and so of the indices that TorchRL's samplers make
    scratch_dir: str | None = None
    _read_device: torch.device | None = None  # None for the CPU
    _world = ALONE
    shared_init = True  # tells collectors that workers may make the first write
    _compilable = False
    _resumed: dict[str, Any] | None = None  # a checkpoint's handle state, for the first buffer

    # TensorStorage's constructor and pickling are skipped: they make locks that a killed
    # process could hold.
    def __init__(
        self,
        max_size: int,
        *,
        name: str | None = None,
        path: str | os.PathLike[str] | None = None,
        ndim: int | None = None,
        dedup: Any = None,
        compress: Any = None,
        ragged: Any = None,
        heap_size: int | None = None,
        new_keys: str | None = None,
        optional: Any = None,
        dtypes: Any = None,
        min_size: int | None = None,
        force: bool = False,
        exclusive: bool = False,
        resume_from: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = "cpu",
        ragged_as: str = "stack",
        padding_side: str = "right",
        padding_value: Any = 0,
        rank: int | None = None,
        world_size: int | None = None,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = True,
        auto_cleanup: bool | None = None,
        consolidated: bool = False,
        cleanup_memmap: bool = True,
    ) -> None:
        wanted = Wanted.of(
            TORCH,
            max_size,
            ndim=ndim,
            dedup=dedup,
            compress=compress,
            ragged=ragged,
            heap_size=heap_size,
            new_keys=new_keys,
            optional=optional,
            dtypes=dtypes,
        )
        options = HandleOptions.checked(
            device, ragged_as, padding_side, padding_value, rank, world_size
        )
        opener = Opener(name, path, scratch_dir, force, exclusive, resume_from, timeout)
        limit = None if min_size is None else Limit.checked(wanted.settings, min_size=min_size)
        self._use(opener.open(wanted, limit=limit), options)
        self._resumed = opener.resumed
        self.scratch_dir = None if scratch_dir is None else os.fspath(scratch_dir)

    @classmethod
    def _on(cls, store: Store, options: HandleOptions) -> "SharedStorage":
        storage = cls.__new__(cls)
        storage._use(store, options)
        return storage

    def _use(self, store: Store, options: HandleOptions) -> None:
        self._read_device, self._world = options.device, options.world
        self._rows = rows = Rows(store, form=options.form)
        _ = rows.known_layout  # so that damage shows on opening
        self._generator: torch.Generator | None = None
        # Weak, so that dropping a buffer frees its memory at once.
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.ndim = rows.store.settings.ndim
        self.checkpointer = None

    def attach(self, buffer: Any) -> None:
        """Called by a buffer that is being built. Makes its methods right across processes."""
        if type(self).get is not SharedStorage.get or type(self).set is not SharedStorage.set:
            raise TypeError(
                f"a buffer would not call {type(self).__name__}'s get() or set(), as it reads and "
                "writes the shared rows in one step; use a transform instead"
            )
        if isinstance(buffer, ReplayBuffer):
            store = self._rows.store
            if store.is_creator and store.name is None and not store.is_persistent:
                warn_if_made_after_copying(buffer)
            adopt(buffer)
            self._rows.labelled |= buffer._is_tensordict
        self._buffers.add(buffer)

    @property
    def _trl_shared_rows(self) -> Rows:
        return self._rows

    @property
    def name(self) -> str | None:
        """The name that the buffer was made with, if any."""
        return self._rows.store.name

    def close(self) -> None:
        """Detaches this handle. Other handles, here and elsewhere, go on."""
        self._rows.store.close()
        self._rows.free_memory()

    def cleanup(self) -> bool:
        """`LazyMemmapStorage`'s name for `close`. Returns whether that freed any rows' memory."""
        store = self._rows.store
        columns = store.columns if store.columns and store.columns.exists() else None
        self.close()
        return columns is not None and not columns.exists()

    # Reads and writes

    @torch.compiler.disable
    def get(self, index: Any) -> Any:
        return self._on_device(indexing.get(self._rows, index))

    def _on_device(self, data: Any) -> Any:
        # A DataLoader's worker cannot use its parent's GPU, and hands its batches over in memory.
        if (device := self._read_device) is None or get_worker_info() is not None:
            return data

        def move(part: Any) -> Any:
            return (
                part.to(device) if isinstance(part, Tensor) or is_tensor_collection(part) else part
            )

        return tree_map(move, data, is_leaf=is_tensor_collection)

    @torch.compiler.disable
    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Appends, if `cursor` names the next slots. With `set_cursor=False`, edits live rows."""
        rows = self._rows
        if not set_cursor:
            return edits.assign(rows, cursor, data)

        index = indexing.as_index(cursor)
        form = BatchForm(not isinstance(index[0], int), 0, rows.labelled)
        layout = rows.layout_for(data, form)
        layout = layout.grown_for(late.Rows(data, form, self.ndim))  # only to count the rows
        capacity, count = layout.schema.capacity, layout.columns_of(data, form)[1]
        slots = indexing.slots_of(index[0], capacity).reshape(-1).tolist()
        start = rows.store.cursors()[1]
        try:
            if len(index) > 1 or slots != [(start + row) % capacity for row in range(count)]:
                raise Conflict
            rows.append(data, form.batched, 0, at=start)
        except Conflict:
            raise IndexError(
                "set() can only append at the shared cursor, which is not at these slots; write "
                "through a ReplayBuffer built on this storage, or edit with storage[index] = data"
            ) from None

    def _init(self, row: Any) -> None:
        """Fixes the schema by one row, and writes nothing."""
        layout = self._rows.layout_for(row, BatchForm(False, 0, self._rows.labelled))
        self._rows.store.define(layout.schema)

    def _empty(self) -> None:
        self._rows.store.empty()

    def __iter__(self) -> Iterator[Any]:
        store = self._rows.store
        restarts = store.counts().restarts
        for slot in itertools.chain(*store.live()):
            try:
                yield self.get(slot)
            except IndexError:  # evicted meanwhile, or emptied
                if store.counts().restarts != restarts:
                    return

    def contains(self, item: Any) -> Any:
        live = self._rows.store.live()
        if not isinstance(item, int | Tensor):
            raise NotImplementedError(f"type {type(item)} is not supported; pass int or Tensor")
        ranges = [range(-sum(map(len, live)), 0), *live]
        slots = item if isinstance(item, Tensor) else torch.tensor(item, device=CPU)
        found = on_one_thread(lambda: indexing.are_live(slots, ranges))
        return found if isinstance(item, Tensor) else bool(found)

    def flatten(self) -> TensorStorage:
        """With `ndim` above 1, a private copy of the transitions that are live now."""
        if self.ndim == 1:
            return self
        flatten = operator.methodcaller("flatten", 0, self.ndim - 1)
        return TensorStorage(
            on_one_thread(lambda: tree_map(flatten, self[:], is_leaf=is_tensor_collection))
        )

    # Sizes, all read from shared memory

    def __len__(self) -> int:
        store = self._rows.store
        return store.transitions(store.size())

    @property
    def initialized(self) -> bool:
        return self._rows.store.schema is not None

    @property
    def max_size(self) -> int:
        """With `ndim` above 1, the first write rounds it up to whole time steps."""
        shape = self._total_shape
        return self._rows.store.settings.max_size if shape is None else shape.numel()

    @property
    def shape(self) -> torch.Size | None:
        schema = self._rows.store.schema
        return None if schema is None else torch.Size([self._len_along_dim0, *schema.lanes])

    @property
    def _total_shape(self) -> torch.Size | None:
        schema = self._rows.store.schema
        return None if schema is None else torch.Size([schema.capacity, *schema.lanes])

    @property
    def _len(self) -> int:
        return len(self)

    @property
    def _len_along_dim0(self) -> int:
        return self._rows.store.size()

    @property
    def _mutation_revision(self) -> int:
        return self._rows.store.counts().operations

    @property
    def _last_cursor_index(self) -> int | None:
        return self._rows.store.cursors()[0]

    _last_cursor = _last_cursor_index

    # What the rest of TorchRL expects of a storage

    @property
    def _storage(self) -> Any:
        """The mapped columns themselves. Rows that are being written may be torn or absent."""
        if not (self._rows.store.is_local and self._rows.known_layout):
            return None
        if (layout := self._rows.refresh()).schema.coded or layout.schema.widened:
            return None
        capacity, files = layout.schema.capacity, self._rows.store.column_files
        tensors = [
            MemoryMappedTensor.from_filename(file, dtype, (capacity, *shape))
            for file, dtype, shape in zip(files, layout.dtypes, layout.shapes, strict=False)
        ]
        return build(layout.root, tensors, torch.Size([capacity, *layout.lanes]))

    @property
    def _attached_entities(self) -> list[Any]:
        return list(self._buffers)

    @property
    def _rng(self) -> torch.Generator | None:
        return self._generator

    @_rng.setter
    def _rng(self, _: object) -> NoReturn:
        # Buffers that this storage has adopted set `_generator`, so any other is foreign.
        raise TypeError(
            "a buffer on a StorageEnsemble would label a SharedStorage's rows before it reads "
            "them; give the members' buffers to a ReplayBufferEnsemble"
        )

    def _bump_mutation_revision(self) -> NoReturn:
        # TorchRL calls this after writing through `storage[:]`, which here is a copy.
        raise RuntimeError(
            "this edit went to a copy of the rows, and the buffer is unchanged; call len(rb) once "
            "on a buffer with delayed_init before editing it, or use storage[index] = data"
        )

    def _share_memory_(self) -> None:
        pass

    def _fork_safe(self) -> bool:
        return True

    def _content_devices(self) -> Any:
        return {CPU}

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_generator": None, "_buffers": None, "_resumed": None}
        if torch_save.is_in_torch_save():
            state["_rows"] = rows = copy.copy(self._rows)
            rows.store = torch_save.saved_form(rows.store)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _buffers=weakref.WeakSet())

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedStorage":
        store = join([clone(ring) for ring in self._rows.store.rings])
        memo[id(self._rows)] = Rows(store, self._rows.labelled, self._rows.form)
        other = memo[id(self)] = type(self).__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other

    def __repr__(self) -> str:
        size = "closed" if self._rows.store.closed else f"len={len(self)}, max_size={self.max_size}"
        return f"{type(self).__name__}({size}, ndim={self.ndim}, name={self.name!r})"

    def _repr_html_(self) -> str | None:
        return notebook.as_html(type(self).__name__, self._rows.store)


adopt_at_construction(SharedStorage)
forward_actor_methods()

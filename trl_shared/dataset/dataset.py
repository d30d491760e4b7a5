"""`SharedDataset`: rows that never change, held once for every process."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trl_shared.dataset import files
from trl_shared.dataset.columns import are_equal, as_columns
from trl_shared.dataset.files import DatasetColumns
from trl_shared.dataset.loader import is_collated_by_default
from trl_shared.layout import tree
from trl_shared.layout.forms import AS_STACK, RaggedForm
from trl_shared.layout.keys import as_key
from trl_shared.layout.layout import SCHEMA_ERRORS
from trl_shared.layout.leaves import Text
from trl_shared.layout.settings import Wanted
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs, decode
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.rows import indexing
from trl_shared.rows.backend import TORCH
from trl_shared.rows.containers import build
from trl_shared.rows.layout import TensorLayout
from trl_shared.runtime import callables
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm import segment as segments
from trl_shared.shm.folder import RECORD
from trl_shared.shm.segment import Segment
from trl_shared.tensors.torch_private import CPU

_Path = str | os.PathLike[str]


class SharedDataset(Dataset[Any]):
    """Read-only rows, of which one copy serves every process. Make one with `create` or `open`.

    Passing it to another process shares it. Reads return copies, so nothing can alter it.

    In a `DataLoader`, a `collate_fn` of your own gets the whole batch, and not a list of rows.

    Made from a checkpoint, it has only the written rows: ours with the oldest first, and a stock
    buffer's by slot. With `ndim` above 1, a row is one time step of all environments; a bare stock
    storage does not save its `ndim`, so save the whole buffer.

    Example:
        >>> import numpy as np
        >>> from trl_shared import SharedDataset
        >>> data = SharedDataset.create({"state": np.eye(5)}, name="starts")
        >>> SharedDataset.open("starts")[1]["state"].tolist()
        [0.0, 1.0, 0.0, 0.0, 0.0]
        >>> len(data), data.sample(3)["state"].shape
        (5, torch.Size([3, 5]))
        >>> data.unlink()
    """

    def __init__(
        self, _home: Segment | Path, _id: str | None = None, _form: RaggedForm = AS_STACK
    ) -> None:
        if not isinstance(_home, Segment | Path):
            raise TypeError("make a dataset with SharedDataset.create(data) or SharedDataset.open")
        folder = _home.of_kind(files.KIND).path if isinstance(_home, Segment) else _home
        record = _home.record if isinstance(_home, Segment) else _own_record(folder)
        self._home, self._folder, self._id = _home, folder, record and record.get("id")
        if _id not in (None, self._id):
            raise FileNotFoundError(errno.ENOENT, "this dataset was replaced; open it anew", folder)
        rows = files.mapped(folder, record) if record else as_columns(folder)
        self._columns: DatasetColumns | None = rows
        self._maker: int | None = None
        self._form = _form
        try:
            self._layout = TensorLayout(rows.schema)
        except SCHEMA_ERRORS as error:
            raise files.damaged(folder, error) from None

    @classmethod
    def create(
        cls,
        data: Any,
        *,
        name: str | None = None,
        path: _Path | None = None,
        dedup: Any = None,
        compress: Any = None,
        ragged: Any = None,
        ragged_as: str = "stack",
        padding_side: str = "right",
        padding_value: Any = 0,
        timeout: float | None = None,
    ) -> "SharedDataset":
        """Makes a dataset, or opens the one that has this name or path.

        Args:
            data: a TensorDict; an array, or a dict or tuple of them; or the path of a TensorDict
                memmap folder or of a buffer's checkpoint. Or a function that returns one: it runs
                only if the dataset is not there, and in one process at a time. If that process
                dies or fails, the next one runs its own. It warns if other code made the dataset
                that is there.
            name: it then lasts until `unlink()` or a reboot. With neither name nor path, it lasts
                until its last user ends.
            path: a folder for it, perhaps on a disk.
            dedup, compress, ragged, ragged_as, padding_side, padding_value: as in `SharedStorage`.
                A checkpoint's shared frames stay shared.
            timeout: seconds to wait for another process that is loading it.

        Raises:
            ValueError: `data` is not a function, and the dataset is there with other rows.
        """
        if name is not None and path is not None:
            raise ValueError("a dataset has a name or a path; leave one of them out")
        deadline, home = Deadline(timeout), None if path is None else Path(path).resolve()
        settings = Wanted.of(TORCH, 1, dedup=dedup, compress=compress, ragged=ragged).settings
        form = RaggedForm.checked(ragged_as, padding_side, padding_value)
        given = None if callable(data) else as_columns(data, settings)
        loader = callables.fingerprint(None if given else data)

        def load() -> DatasetColumns:
            return (given or as_columns(data(), settings))._replace(loader=loader)

        if home is None:
            segment = files.in_memory(load, name, deadline)
            is_new, dataset = segment.is_new, cls(segment, None, form)
        else:
            is_new, dataset = files.on_disk(load, home, deadline), cls(home, None, form)
        if is_new:
            dataset._maker = os.getpid()
        elif given and not are_equal(given, dataset._rows):
            raise ValueError(
                f"the dataset {name or str(home)!r} exists, with other rows; unlink() it first, or "
                "use another name or path"
            )
        elif not given and callables.are_known_to_differ(str(dataset._rows.loader), loader):
            warnings.warn(
                f"the dataset {name or str(home)!r} was made by another loader, so this one was "
                "not run; if its rows are out of date, unlink() it and create it again",
                stacklevel=2,
            )
        return dataset

    @classmethod
    def open(
        cls,
        name: str | None = None,
        *,
        path: _Path | None = None,
        ragged_as: str = "stack",
        padding_side: str = "right",
        padding_value: Any = 0,
        timeout: float | None = None,
    ) -> "SharedDataset":
        """Opens a dataset.

        `path` may be a TensorDict memmap folder or a buffer's checkpoint too. It is used in place,
        unless it is compressed or compact: each process then unpacks a copy, so prefer `create`.

        Each process has its own copy of text too. Do not save over a folder that is in use.

        Raises:
            FileNotFoundError: there is none, and none appeared within `timeout` seconds.
        """
        if (name is None) == (path is None):
            raise TypeError("open() needs the name or the path of a dataset, and not both")
        form = RaggedForm.checked(ragged_as, padding_side, padding_value)

        def attempt() -> "SharedDataset":
            return cls(Path(path).resolve() if path is not None else _find(name), None, form)

        return Deadline(timeout or 0).retry(attempt, FileNotFoundError)

    @property
    def _rows(self) -> DatasetColumns:
        if self._columns is None:
            raise ValueError("this handle on the dataset is closed; open another")
        return self._columns

    def __len__(self) -> int:
        return self._rows.schema.capacity

    def __getitem__(self, index: Any) -> Any:
        """A copy of a row; of the rows that a slice, an array or a mask picks; or of a column."""
        if key := as_key(index):
            column = self._read(indexing.slots_of(slice(None), len(self)), key)
            is_text = type(tree.find(self._layout.root, key)) is Text
            return column.tolist() if is_text else column  # as a TensorDict does
        first, *rest = indexing.as_index(index)
        if rest or not indexing.takes_one_dimension(first):
            raise IndexError("a dataset takes one index, for its rows; index the result further")
        return self._read(indexing.slots_of(first, len(self)))

    def __getitems__(self, indices: list[int]) -> Any:
        """A DataLoader's batch, in one read. Any `collate_fn` but the default gets it whole."""
        root = self._layout.root
        if getattr(root, "kind", None) == "tensordict" or not is_collated_by_default():
            return self[indices]
        # The default passes a TensorDict through, and needs anything else as a list of rows.
        tensors = self._take(indexing.slots_of(indexing.as_index(indices)[0], len(self)), root)
        rows = zip(*(t.unbind() if isinstance(t, Tensor) else t for t in tensors), strict=True)
        lanes = torch.Size(self._layout.lanes)
        return [build(root, dict(zip(root.columns, row, strict=True)), lanes) for row in rows]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def sample(self, batch_size: int, *, generator: torch.Generator | None = None) -> Any:
        """Rows drawn uniformly, with replacement.

        With no `generator`, the process that made the dataset uses torch's global one. Others are
        often seeded alike, and so use a random stream of their own.
        """
        count = whole_number("batch_size", batch_size, 1, MAX_SIZE)
        if generator is None and self._maker != os.getpid():
            generator = torch.Generator()
            generator.seed()
        return self._read(torch.randint(len(self), (count,), generator=generator, device=CPU))

    def _read(self, slots: Tensor, key: tuple[str, ...] = ()) -> Any:
        tensors = self._take(slots, node := tree.find(self._layout.root, key))
        return build(
            node,
            dict(zip(node.columns, tensors, strict=True)),
            slots.shape + self._layout.lanes,
            self._form,
        )

    def _take(self, slots: Tensor, node: tree.Node) -> list[Any]:
        schema, columns, values, _ = self._rows
        tensors = self._layout.allocate((*slots.shape,), node.columns)
        flat, blobs = slots.numpy().reshape(-1), Blobs()
        for column, tensor in zip(node.columns, tensors, strict=True):
            target = None  # for the extents of an array
            if column in schema.varying or column not in schema.coded:
                target = packed.rows_at(tensor.data_ptr(), flat.size, schema.widths[column])
            taken = columns[column].take(flat, 0, target, "clip")  # "raise" would copy twice
            if column in schema.coded:
                extents = taken.view(np.int64).reshape(-1, 2)
                try:
                    blobs.point_into(values, extents.ctypes.data, len(extents))
                except ValueError as error:
                    raise files.damaged(self._folder, error) from None
                if target is None:
                    decode(schema, column, extents, tensor.data_ptr())
        return self._layout.decode(tensors, blobs, node.columns)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a SharedDataset is read-only; create another from the changed rows")

    def unlink(self) -> None:
        """Removes its name or its folder, and closes this handle. Other open handles go on."""
        home = self._home
        if isinstance(home, Segment):
            with contextlib.suppress(FileNotFoundError):  # another handle was first
                if home.name is not None and _find(home.name).path == home.path:
                    segments.unlink(home.name)
        elif self._id is None:
            raise ValueError(f"trl_shared did not make {str(home)!r}; remove it yourself")
        elif (_own_record(home) or {}).get("id") == self._id:
            files.remove(home)
        self.close()

    def close(self) -> None:
        """Detaches this handle."""
        self._columns = None
        if isinstance(self._home, Segment):
            self._home.close()

    def __enter__(self) -> "SharedDataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        _ = self._rows
        return type(self), (self._home, self._id, self._form)

    def __repr__(self) -> str:
        size = "closed" if self._columns is None else f"len={len(self)}"
        home = self._home
        where = f"name={home.name!r}" if isinstance(home, Segment) else f"path={str(home)!r}"
        return f"{type(self).__name__}({size}, {where})"


def _find(name: Any) -> Segment:
    try:
        return Segment.find(name)
    except FileNotFoundError as error:
        error.strerror = f"no dataset is named {name!r}; make it with SharedDataset.create"
        raise


def _own_record(folder: Path) -> dict[str, Any] | None:
    return files.read_own(folder) if (folder / RECORD).is_file() else None

"""`SharedDataset`: rows that never change, held once for every process."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torch.utils.data import Dataset

from trl_shared.checkpoint.as_data import data_in
from trl_shared.dataset import files
from trl_shared.dataset.files import DatasetColumns
from trl_shared.dataset.loader import is_collated_by_default
from trl_shared.layout import tree
from trl_shared.layout.keys import as_key, describe
from trl_shared.layout.layout import SCHEMA_ERRORS, BatchForm
from trl_shared.ring import packed
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import MAX_SIZE, Settings
from trl_shared.rows import indexing
from trl_shared.rows.layout import TensorLayout, build
from trl_shared.runtime import callables
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm import segment as segments
from trl_shared.shm.folder import RECORD
from trl_shared.shm.segment import Segment
from trl_shared.tensors.torch_private import CPU

_Path = str | os.PathLike[str]
_COMPARED_BYTES = 4 << 20  # at a time


class SharedDataset(Dataset[Any]):
    """Read-only rows, of which one copy serves every process. Make one with `create` or `open`.

    Passing it to another process shares it. Reads return copies, so nothing can alter it.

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

    def __init__(self, _home: Segment | Path, _id: str | None = None) -> None:
        if not isinstance(_home, Segment | Path):
            raise TypeError("make a dataset with SharedDataset.create(data) or SharedDataset.open")
        folder = _home.of_kind(files.KIND).path if isinstance(_home, Segment) else _home
        record = _home.record if isinstance(_home, Segment) else _own_record(folder)
        self._home, self._id = _home, record and record.get("id")
        if _id not in (None, self._id):
            raise FileNotFoundError(errno.ENOENT, "this dataset was replaced; open it anew", folder)
        rows = files.mapped(folder, record) if record else _as_columns(folder)
        self._columns: DatasetColumns | None = rows
        self._maker: int | None = None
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
            timeout: seconds to wait for another process that is loading it.

        Raises:
            ValueError: `data` is not a function, and the dataset is there with other rows.
        """
        if name is not None and path is not None:
            raise ValueError("a dataset has a name or a path; leave one of them out")
        deadline, home = Deadline(timeout), None if path is None else Path(path).resolve()
        given = None if callable(data) else _as_columns(data)
        loader = callables.fingerprint(None if given else data)

        def load() -> DatasetColumns:
            return (given or _as_columns(data()))._replace(loader=loader)

        if home is None:
            segment = files.in_memory(load, name, deadline)
            is_new, dataset = segment.is_new, cls(segment)
        else:
            is_new, dataset = files.on_disk(load, home, deadline), cls(home)
        if is_new:
            dataset._maker = os.getpid()
        elif given and not _are_equal(given, dataset._rows):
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
        cls, name: str | None = None, *, path: _Path | None = None, timeout: float | None = None
    ) -> "SharedDataset":
        """Opens a dataset.

        `path` may be a TensorDict memmap folder or a buffer's checkpoint too. It is used in place,
        unless it is compressed or compact: each process then unpacks a copy, so prefer `create`.

        Raises:
            FileNotFoundError: there is none, and none appeared within `timeout` seconds.
        """
        if (name is None) == (path is None):
            raise TypeError("open() needs the name or the path of a dataset, and not both")

        def attempt() -> "SharedDataset":
            return cls(Path(path).resolve() if path is not None else _find(name))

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
            return self._read(indexing.slots_of(slice(None), len(self)), key)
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
        rows = zip(*map(Tensor.unbind, tensors), strict=True)
        return [build(root, row, torch.Size()) for row in rows]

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
        return build(node, dict(zip(node.columns, tensors, strict=True)), slots.shape)

    def _take(self, slots: Tensor, node: tree.Node) -> list[Tensor]:
        columns = self._rows.columns
        tensors = self._layout.allocate((*slots.shape,), node.columns)
        flat = slots.numpy().reshape(-1)
        for column, tensor in zip(node.columns, tensors, strict=True):
            target = packed.rows_at(tensor.data_ptr(), flat.size, columns[column].shape[1])
            columns[column].take(flat, 0, target, "clip")  # "raise" would copy twice
        return tensors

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
        return type(self), (self._home, self._id)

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


def _as_columns(data: Any) -> DatasetColumns:
    """On the data's own memory, where that is laid out as needed."""
    form = BatchForm(tensordicts=True)
    if isinstance(data, str | os.PathLike):
        data = data_in(Path(data))
        form = BatchForm(tensordicts=_fits_a_tensordict(data))
    if isinstance(data, list) and not data:
        raise _no_rows()
    layout = TensorLayout.infer(data, Settings(1), form)
    if layout.schema.coded:
        key = layout.leaves[layout.schema.coded[0]].key
        raise TypeError(f"{describe(key)} holds text, which a dataset cannot; leave it out")
    tensors, count = layout.columns_of(data, form)
    if not count:
        raise _no_rows()
    return DatasetColumns(
        replace(layout.schema, capacity=count), [_bytes_of(t, count) for t in tensors]
    )


def _fits_a_tensordict(data: Any) -> bool:
    """A buffer's dicts may hold tuples too, and have numbers as keys."""
    if isinstance(data, dict):
        return all(type(key) is str and _fits_a_tensordict(value) for key, value in data.items())
    return isinstance(data, Tensor) or is_tensor_collection(data)


def _no_rows() -> ValueError:
    return ValueError("a dataset needs at least one row, and this data has none")


def _bytes_of(tensor: Tensor, rows: int) -> Bytes:
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return flat.reshape(rows, flat.size // rows)


def _are_equal(one: DatasetColumns, other: DatasetColumns) -> bool:
    step = _COMPARED_BYTES // max(1, *one.schema.widths) + 1
    return one.schema == other.schema and all(
        np.array_equal(ours[start : start + step], theirs[start : start + step])
        for ours, theirs in zip(one.columns, other.columns, strict=True)
        for start in range(0, len(ours), step)
    )

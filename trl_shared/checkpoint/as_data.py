"""The rows in a folder as one batch, for a dataset."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trl_shared.checkpoint import files
from trl_shared.checkpoint.memmap_folder import load_memmap, map_tensor
from trl_shared.checkpoint.read import open_own
from trl_shared.checkpoint.save import VALUES
from trl_shared.checkpoint.stock.folder import rows_in
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import Schema
from trl_shared.rows.containers import build
from trl_shared.runtime.deadline import Deadline


class EncodedRows(NamedTuple):
    schema: Schema  # whose capacity is their number
    columns: list[Bytes]  # each of the shape (rows, width), with offsets in its extents
    values: Bytes


def data_in(path: Path, may_stay_encoded: Callable[[Schema], bool]) -> Any:
    """Of a checkpoint or a TensorDict memmap folder. Plain columns are mapped, not copied.

    Shared frames would take many times their size as a batch, and ragged arrays might lose their
    kind. So those give `EncodedRows` if they may.
    """
    if not files.holds_checkpoint(path := path.absolute()):
        return load_memmap(path)

    def rows_of(found: files.FolderFiles) -> Any:
        rows = _own_rows(found, may_stay_encoded) if found.is_own else rows_in(found)
        found.check_unchanged()
        return rows

    return files.read(path, Deadline(None), rows_of)


def _own_rows(found: files.FolderFiles, may_stay_encoded: Callable[[Schema], bool]) -> Any:
    source = open_own(found)
    layout, count = source.layout, sum(part.rows for part in source.parts)
    if layout is None or not count:
        return []
    schema, paths = layout.schema, list(map(found.path, source.names))
    if (schema.shared or schema.ragged) and may_stay_encoded(schema):
        columns = [
            map_tensor(path, torch.uint8, (count, width)).numpy()
            for path, width in zip(paths, schema.encoded.widths, strict=True)
        ]
        values = map_tensor(found.path(VALUES), torch.uint8, [source.value_bytes]).numpy()
        return EncodedRows(replace(schema, capacity=count), columns, values)

    coded = dict(zip(schema.coded, source.columns(schema.coded, 0, count), strict=True))
    tensors = [
        coded[c] if c in coded else map_tensor(path, layout.dtypes[c], (count, *layout.shapes[c]))
        for c, path in enumerate(paths)
    ]
    rows = build(layout.root, tensors, torch.Size([count, *layout.lanes]))
    return tuple(rows) if isinstance(rows, list) else rows  # a list would be one of rows

"""`update_if_present`: checks generations and versions, and patches, as one operation."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.keys import as_key
from trl_shared.layout.leaves import Leaf
from trl_shared.layout.patch import Patch
from trl_shared.ring.errors import DeadSlot, Outgrown
from trl_shared.rows import indexing
from trl_shared.rows.backend import as_bits, as_tensor
from trl_shared.rows.by_index import try_patch
from trl_shared.rows.edits import modify
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows, are_slots
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU


def update_if_present(
    rows: Rows,
    index: Any,
    generation: Any,
    patch: Mapping[Any, Any],
    version_key: Any,
    version: Any,
    require_newer: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns which records were applied, and which were rejected for their version."""
    arguments = rows, index, generation, patch, version_key, version, require_newer
    if version_key is None and version is None:
        if (updated := try_patch(rows, index, generation, patch)) is not None:
            return updated, None
    elif found := _try_versioned(*arguments):
        return found
    return on_one_thread(lambda: _update(*arguments))


def _try_versioned(
    rows: Rows, index: Any, generation: Any, patch: Any, key: Any, version: Any, require_newer: bool
) -> tuple[Tensor, Tensor] | None:
    """The fast path, for one int64 version of each record, or one for all."""
    layout = rows._layout
    if not (rows.store.is_local and layout and type(patch) is dict and type(index) is Tensor):
        return None
    column = layout.column_of(key)
    if column is None or layout.dtypes[column] is not torch.int64:
        return None
    if layout.shapes[column] not in ((), (1,)) or column in layout.schema.coded:
        return None
    if type(version) is int and abs(version) < 1 << 63:
        version = torch.from_numpy(np.full(index.shape, version))
    given = index, generation, version
    if not all(type(t) is Tensor and are_slots(t) and t.shape == (index.numel(),) for t in given):
        return None
    since = rows.store.edit_version()
    try:
        (stored,), current = rows.read(index, [column])
    except (DeadSlot, Outgrown):
        return None
    live, new, old = current.numpy() == generation.numpy(), version.numpy(), stored.numpy().ravel()
    wins = _newest_per_cell(index.numpy(), new, live & (new > old if require_newer else new >= old))
    meant = torch.from_numpy(np.where(wins, generation.numpy(), -1))
    whole = {**patch, key: version}
    updated = try_patch(rows, index, meant, whole, since) if len(whole) > len(patch) else None
    return None if updated is None else (updated, torch.from_numpy(live & ~wins))


def _update(
    rows: Rows,
    index: Any,
    generation: Any,
    patch: Mapping[Any, Any],
    version_key: Any,
    version: Any,
    require_newer: bool,
) -> tuple[Tensor, Tensor | None]:
    rows.store.flush()
    coordinates, generations = _records(rows.layout, index, generation)
    count, dimensions = coordinates.shape
    if (version_key is None) != (version is None):
        raise ValueError("version_key and version must be provided together.")

    def picked(_: TensorLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
        return count, *shape[dimensions - 1 :]

    def convert(layout: TensorLayout) -> tuple[dict[int, Any], int | None]:
        values = source.columns(picked, layout)[1]
        if version is None:
            return values, None
        column = _version_column(layout, version_key, values, dimensions)
        versions = as_tensor(version, layout.leaves[column].key)
        versions = versions.reshape(1).expand(count) if versions.numel() == 1 else versions
        values[column] = layout.conform(column, versions, picked(layout, layout.shapes[column]))
        if (most := layout.schema.piece_rows(values)) < min(count, layout.schema.capacity):
            # In pieces, an attempt that starts again would meet the versions that it wrote itself.
            raise ValueError(f"an update with versions can hold {most:,} such records; split it")
        return values, column

    layout = rows.layout if version is None else rows.refresh()
    row = *layout.lanes, *layout.batch_shape
    source = Patch(patch, rows.labelled, partial(picked, layout, row), layout.batch_shape)

    def attempt(shard: int) -> tuple[Tensor, Tensor]:
        values, version_column = rows.fitting(
            convert, lambda: source, lambda schema, found: schema.journal_bytes(count, found[0])
        )
        present = indexing.are_live(coordinates[:, 0], rows.store.live_by_ring()[shard])
        records = present.nonzero()[:, 0]
        slots, row_of = torch.unique(coordinates[records, 0], return_inverse=True)
        targets = torch.cat([row_of[:, None], coordinates[records, 1:]], 1)
        accepted, rejected = torch.zeros_like(present), torch.zeros_like(present)

        def change(tensors: dict[int, Tensor], current: Tensor) -> Tensor:
            live = wins = current[row_of] == generations[records]
            if version_column is not None:
                stored = tensors[version_column][targets.unbind(1)].reshape(-1)
                incoming = values[version_column][records].reshape(-1)
                wins = live & (incoming > stored if require_newer else incoming >= stored)
                cells = np.unique(targets.numpy(), axis=0, return_inverse=True)[1].reshape(-1)
                ranks = torch.unique(incoming, return_inverse=True)[1]  # NumPy lacks some dtypes
                wins = torch.from_numpy(_newest_per_cell(cells, ranks.numpy(), wins.numpy()))
            accepted[records], rejected[records] = wins, live & ~wins
            for column, value in values.items():
                as_bits(tensors[column])[targets[wins].unbind(1)] = as_bits(value)[records[wins]]
            return torch.zeros_like(slots, dtype=torch.bool).index_fill_(0, row_of[wins], True)

        written = modify(rows, slots, list(values), change)
        accepted[records] &= written[row_of]
        return accepted, rejected

    # One at a time, so that a shard that starts again does not meet the versions of another's.
    results = [
        rows.retry_if_emptied(partial(attempt, shard)) for shard in range(len(rows.store.rings))
    ]
    accepted, rejected = (torch.stack(flags).any(0) for flags in zip(*results, strict=True))
    return accepted, None if version is None else rejected


def _records(layout: TensorLayout, index: Any, generation: Any) -> tuple[Tensor, Tensor]:
    """Each record's coordinates, as (records, dimensions), and its generation."""
    if isinstance(index, tuple):
        index = torch.stack(
            [torch.as_tensor(part, device=CPU) for part in indexing.as_index(index)], -1
        )
    coordinates, generations = (
        torch.as_tensor(part, device=CPU) for part in indexing.as_index((index, generation))
    )
    coordinates = coordinates.reshape(-1, 1) if coordinates.ndim < 2 else coordinates
    shape = (layout.schema.capacity, *layout.lanes)
    is_integers = coordinates.dtype is torch.int64
    if not is_integers or coordinates.ndim > 2 or not 1 <= coordinates.shape[1] <= len(shape):
        raise ValueError(
            f"index must hold one slot, or {len(shape)} coordinates, for each record, but is "
            f"{coordinates.dtype} of shape {tuple(coordinates.shape)}"
        )
    if generations.numel() != len(coordinates):
        raise ValueError(
            "index and generation must address the same number of records, got "
            f"{len(coordinates)} indices and {generations.numel()} generations."
        )
    lanes = [indexing.slots_of(*pair) for pair in zip(coordinates.T[1:], shape[1:], strict=False)]
    return torch.stack([coordinates[:, 0], *lanes], 1), generations.reshape(-1)


def _version_column(
    layout: TensorLayout, version_key: Any, values: dict[int, Any], dimensions: int
) -> int:
    node = tree.find(layout.root, as_key(version_key) or (version_key,))
    if type(node) is not Leaf or math.prod(layout.shapes[node.column][dimensions - 1 :]) != 1:
        raise ValueError(f"version_key {version_key!r} must reference a per-record scalar field.")
    if node.column in values:
        raise ValueError(f"version_key {version_key!r} may not appear in patch.")
    return node.column


def _newest_per_cell(cells: Any, versions: Any, candidates: Any) -> Any:
    """Of the candidates for one cell, keeps the highest version, and of equals the last."""
    records = np.flatnonzero(candidates)
    records = records[np.lexsort((versions[records], cells[records]))]
    kept = candidates.copy()
    kept[records[:-1][cells[records[1:]] == cells[records[:-1]]]] = False
    return kept

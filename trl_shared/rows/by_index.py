"""The fast paths of reads and edits by index, each one native call on a local ring.

They only ever succeed or change nothing; `indexing.py` and `edits.py` do the rest, and raise.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.layout.layout import LABELS
from trl_shared.rows.fast_paths import DRAW_TOOLS
from trl_shared.rows.rows import Rows, are_slots
from trl_shared.tensors.allocators import Shape, remember

_MOST_SLOTS = 1 << 63
_WORD = np.dtype(np.int64)


def _slots(ring: Any, index: Any) -> tuple[Shape, bytes] | None:
    """The shape and the slots of a number, a slice, or a flat tensor or array of int64."""
    kind = type(index)
    if kind is int and 0 <= index < _MOST_SLOTS:
        return (), index.to_bytes(8, sys.byteorder)
    if kind is Tensor:
        if index.ndim != 1 or index.layout is not torch.strided or not are_slots(index):
            return None
        if index.is_neg() or not (address := index.data_ptr()):
            return None
        words = core.view(address, index.nbytes).tobytes()
        return (len(words) >> 3,), words
    if kind is np.ndarray:
        return (index.shape, index.tobytes()) if index.dtype is _WORD and index.ndim == 1 else None
    if kind not in (int, slice) or not (size := ring.size_from_slot_0()):
        return None
    if kind is int:
        return _slots(ring, index + size) if -size <= index < 0 else None
    slots = np.arange(*index.indices(size), dtype=_WORD)
    return slots.shape, slots.tobytes()


@torch.compiler.disable
def try_get(rows: Rows, index: Any, key: Any = None) -> Any:
    """Some rows, or their values under `key`. None if it cannot."""
    templates, ring = rows._templates, rows.store
    if not (ring.is_local and (found := _slots(ring, index)) and found[1]):
        return None
    shape, slots = found
    if (template := templates.get((shape, key), False)) is False:
        if not (rows.labelled and (layout := rows.known_layout)):
            return None
        if key is not None and layout.column_of(key) is None:
            return None
        template = layout.batch_template(shape, rows.pool, 1, () if key is None else [key])
        remember(templates, (shape, key), template)
    native = ring.native  # type: ignore[attr-defined]
    data = template and native.draw(DRAW_TOOLS, template, len(slots) >> 3, slots, False)
    return data if key is None or data is None else data[key]


@torch.compiler.disable
def try_assign(rows: Rows, index: Any, data: Any, key: Any = None) -> bool:
    """Edits all columns, or that of `key`, in whole rows."""
    ring: Any = rows.store
    if not (ring.is_local and (layout := rows._layout) and (found := _slots(ring, index))):
        return False
    shape, slots = found
    match = layout.fast_match if key is None else layout.match_of(key)
    if not (values := match and match(data, bool(shape), LABELS if rows.labelled else None)):
        return False
    _owners, sources, count = values
    return count == len(slots) >> 3 and bool(ring.try_assign(sources, slots))


@torch.compiler.disable
def try_patch(
    rows: Rows, index: Any, generation: Any, patch: Mapping[Any, Any], since: int | None = None
) -> Tensor | None:
    """Edits some columns of the rows that still have these generations, and says which did.

    With `since`, it fails if a later operation has edited one of them.
    """
    ring: Any = rows.store
    if not (ring.is_local and (layout := rows._layout) and type(patch) is dict and patch):
        return None
    if type(index) is not Tensor or type(generation) is not Tensor:
        return None
    slots, generations = _slots(ring, index), _slots(ring, generation)
    if not (slots and generations and slots[0] == generations[0]):
        return None
    found = [(match := layout.match_of(k)) and match(v, True, None) for k, v in patch.items()]
    matches = [each for each in found if each and each[2:] == slots[0]]
    sources = [max(addresses) for addresses in zip(*(each[1] for each in matches), strict=True)]
    if len(sources) - sources.count(0) != len(patch):
        return None
    updated = np.empty(slots[0], np.bool_)
    is_done = ring.try_assign(sources, slots[1], generations[1], core.address_of(updated), since)
    return torch.from_numpy(updated) if is_done else None

"""The rows in a folder as one batch, for a dataset."""

import warnings
from pathlib import Path
from typing import Any

import torch

from trl_shared.checkpoint import files
from trl_shared.checkpoint.memmap_folder import load_memmap, map_tensor, read_json
from trl_shared.checkpoint.read import open_own
from trl_shared.checkpoint.stock.folder import rows_in
from trl_shared.layout import tree
from trl_shared.layout.keys import describe
from trl_shared.rows.layout import build
from trl_shared.runtime.deadline import Deadline


def data_in(path: Path) -> Any:
    """Of a checkpoint or a TensorDict memmap folder. Plain columns are mapped, not copied."""
    if not files.holds_checkpoint(path := path.absolute()):
        return load_memmap(path)
    return files.read(path, Deadline(None), lambda f: _own_rows(f) if f.is_own else rows_in(f))


def _own_rows(found: files.FolderFiles) -> Any:
    source = open_own(found)
    layout, count = source.layout, sum(part.rows for part in source.parts)
    if layout is None or not count:
        return []
    if any(type(layout.leaves[column]) is tree.Leaf for column in layout.schema.coded):
        tensors = source.read(0, count)[0]  # some are compressed
    else:
        names = read_json(found.folder / files.MANIFEST)["body"]["columns"]
        tensors = [
            None
            if isinstance(leaf, tree.Text)
            else map_tensor(found.path(name), dtype, (count, *shape))
            for leaf, name, dtype, shape in zip(
                layout.leaves, names, layout.dtypes, layout.shapes, strict=True
            )
        ]
        found.check_unchanged()
    _leave_out_text(layout.root)
    rows = build(layout.root, tensors, torch.Size([count, *layout.lanes]))
    return tuple(rows) if isinstance(rows, list) else rows  # a list would be one of rows


def _leave_out_text(node: tree.Node) -> None:
    if isinstance(node, tree.Keyed):
        for name, child in list(node.children.items()):
            if isinstance(child, tree.Text):
                del node.children[name]
                message = (
                    f"{describe(child.key)} holds text, which a dataset cannot; it is left out"
                )
                warnings.warn(message, stacklevel=2)
            _leave_out_text(child)

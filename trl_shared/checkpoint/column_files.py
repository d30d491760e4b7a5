"""Names the columns' files, so that `TensorDict.load_memmap` opens their folder."""

import json
from typing import Any

from trl_shared.layout import tree
from trl_shared.layout.leaves import Leaf
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.tensordict_private import MEMMAP_TYPE, file_name_of

_OURS = "trl_shared"
_TAKEN = {"shape", "device", "_type", "_names", "meta.json"}
_LONGEST = 200


def outline(layout: TensorLayout, rows: int) -> tuple[list[str], dict[str, bytes]]:
    """Each column's file, and the contents of the folders' records."""
    files = [f"{_OURS}.{number}" for number in range(len(layout.leaves))]
    records: dict[str, bytes] = {}

    def visit(children: Any, folder: str, batch_shape: tuple[int, ...]) -> None:
        record: dict[str, Any] = {}
        for number, (key, node) in enumerate(children):
            key = key if _is_usable(key := str(key)) and key not in record else f"{_OURS}-{number}"
            path = folder + file_name_of(key)
            if not isinstance(node, Leaf):
                record[key] = {"type": "TensorDict"}
                visit(_children(node), f"{path}/", getattr(node, "batch_shape", ()))
            elif not (column := layout.schema.columns[node.column]).codec:
                files[node.column] = f"{path}.memmap"
                record[key] = {"shape": [rows, *column.shape], "dtype": f"torch.{column.dtype}"}
        record |= {"shape": [rows, *layout.lanes, *batch_shape], "device": "cpu"}
        records[f"{folder}meta.json"] = json.dumps(record | MEMMAP_TYPE).encode()

    visit(_children(layout.root), "", layout.batch_shape)
    return files, records


def _children(node: tree.Node) -> Any:
    if isinstance(node, Leaf):
        return [("data", node)]
    return node.children.items() if isinstance(node, tree.Keyed) else enumerate(node.children)


def _is_usable(key: str) -> bool:
    is_free = key not in _TAKEN and not key.startswith(_OURS) and not key.endswith(".memmap")
    return is_free and key.isprintable() and len(file_name_of(key).encode()) <= _LONGEST

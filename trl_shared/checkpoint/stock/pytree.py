"""Opens a storage of one tensor or of a pytree, which TorchRL saves as one file for each leaf."""

from pathlib import Path
from typing import Any

from trl_shared.checkpoint.memmap_folder import dtype_named, map_tensor
from trl_shared.checkpoint.stock.hints import Hints

_SINGLE = "_-single-tensor-_"


def open_pytree(folder: Path, leaves: dict[str, Any], hints: Hints) -> Any:
    # A record has dots for slashes, so only the file's path tells which dots were in a key.
    paths = (str(file.relative_to(folder).with_suffix("")) for file in folder.rglob("*.memmap"))
    found = {path.replace("/", "."): path for path in paths}
    # Nor does the path tell which slashes were, or which digits were numbers.
    known = {"/".join(map(str, key)): key for key in hints.keys}
    root: dict[Any, Any] = {}
    for name, leaf in leaves.items():
        if name not in found and all(leaf["shape"]):  # an empty tensor has no file
            raise ValueError(f"the file of {name!r} is missing")
        path = found.get(name) or name.replace(".", "/")
        guess = (int(part) if _is_number(part) else part for part in path.split("/"))
        *parents, last = known.get(path) or guess
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        file = folder / f"{path}.memmap"
        node[last] = map_tensor(file, dtype_named(leaf["dtype"]), leaf["shape"])
    return root[_SINGLE] if _SINGLE in root else _with_tuples(root)


def _is_number(name: str) -> bool:
    return name.isdecimal() and str(int(name)) == name


def _with_tuples(node: Any) -> Any:
    """The files do not name their containers, and keys that count from 0 are usually a tuple's."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_tuples(child) for key, child in node.items()}
    return tuple(children.values()) if list(node) == list(range(len(node))) else children

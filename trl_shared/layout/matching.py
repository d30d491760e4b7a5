"""Checks the usual batch, which has the stored keys and shapes, in one native call.

A fast path only ever says yes or "not sure"; slower code converts the rest and explains errors.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from trl_shared._native import core
from trl_shared.layout import tree
from trl_shared.layout.leaves import Text
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.casts import Shape

Match = tuple[list[Any], list[int], int]  # the owners of the memory, its addresses, and the rows
FastMatch = Callable[..., Match | None]  # takes the arguments of `core.match_batch` from `data` on

_KINDS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}


def leaf_plan(backend: Backend, column: int, dtype: Any, shape: Shape) -> tuple[Any, ...]:
    kind = _KINDS.get(casts.name_of(dtype).rstrip("0123456789"), "\0")
    return column, dtype, ord(kind), dtype.itemsize, shape, *backend.vetoes(dtype)


def fast_match(root: tree.Node, dtypes: list[Any], shapes: list[Shape]) -> FastMatch:
    if root.is_ragged or any(isinstance(node, tree.Ordered | Text) for node in tree.nodes(root)):
        return lambda *_: None

    def plan(node: Any) -> Any:
        if isinstance(node, tree.Keyed):
            return {_interned(key): plan(child) for key, child in node.children.items()}
        return leaf_plan(root.backend, node.column, dtypes[node.column], shapes[node.column])

    plans = [plan(root)]
    if isinstance(root, tree.Keyed) and any(len(leaf.key) > 1 for leaf in root.leaves):
        # A dict may have paths for its nested keys, or for all.
        plans.append(
            {_interned(n.key if len(n.key) > 1 else n.key[0]): plan(n) for n in root.leaves}
        )
        plans.append({_interned(leaf.key): plan(leaf) for leaf in root.leaves})
    return partial(core.match_batch, root.backend.match_kinds, plans, len(dtypes))


def _interned(key: Any) -> Any:
    """As users' literals are, so that a lookup compares no text."""
    if isinstance(key, tuple):
        return tuple(map(_interned, key))
    return sys.intern(key) if type(key) is str else key

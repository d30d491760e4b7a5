"""The usual batch, a TensorDict or dict laid out just as it is stored, checked in few bytecodes.

This only ever says yes or "not sure"; `Layout.columns_of` converts the rest and explains errors.
"""

from operator import attrgetter
from typing import Any

from numpy import ndarray
from tensordict import TensorDict
from torch import Tensor, from_numpy

from trl_shared.replay import _compat, tree

_describe = attrgetter("__class__", "dtype", "is_cpu", "shape")


class Express:
    def __init__(self, root: tree.Node, specs: list[tuple[Any, tuple[int, ...]]]) -> None:
        """`specs` holds each column's dtype, and the shape of one of its rows."""
        self._specs = specs
        self._has_complex = any(dtype.is_complex for dtype, _ in specs)
        self._expected: tuple[Any, list[Any]] = (None, [])  # for the last batch size seen
        # A breadth-first walk, as positions in the list of what it has found so far.
        self._containers: list[tuple[int, tuple[Any, ...]]] = []
        self._leaves = [0] * len(specs)
        nodes = [root]
        for position, node in enumerate(nodes):
            if isinstance(node, tree.Keyed):
                self._containers.append((position, tuple(node.children)))
                nodes += node.children.values()
            elif isinstance(node, tree.Leaf):
                self._leaves[node.column] = position
            else:
                self._leaves = []
                return

    def columns_of(
        self, data: Any, batched: bool, labelled: bool
    ) -> tuple[list[Tensor], int] | None:
        found, has_dicts = [data], False
        try:
            for position, keys in self._containers:
                entries = found[position]
                if type(entries) is TensorDict:
                    entries = _compat.entries(entries)
                elif type(entries) is dict:
                    has_dicts = True
                else:
                    return None
                found += map(entries.__getitem__, keys)
                # A TensorDict that is written again still has the label from its last write.
                if (extra := len(entries) - len(keys)) and not (
                    extra == 1
                    and labelled
                    and not position
                    and "index" in entries
                    and "index" not in keys
                ):
                    return None

            tensors = list(map(found.__getitem__, self._leaves))
            if has_dicts:
                tensors = [
                    from_numpy(value) if type(value) is ndarray and value.flags.writeable else value
                    for value in tensors
                ]
            described = list(map(_describe, tensors))
            rows = described[0][3][0] if batched else 1
            lead = (rows,) if batched else ()
            known, expected = self._expected
            if lead != known:
                expected = [(Tensor, dtype, True, lead + shape) for dtype, shape in self._specs]
                self._expected = lead, expected
            if (
                described == expected
                and all(map(Tensor.is_contiguous, tensors))
                and not any(map(Tensor.is_neg, tensors))
                and not (self._has_complex and any(map(Tensor.is_conj, tensors)))
            ):
                return tensors, rows
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            pass
        return None

"""A layout for torch: it also allocates columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.forms import RaggedForm
from trl_shared.layout.keys import Key, as_key
from trl_shared.layout.layout import LABELS, BatchForm, Layout
from trl_shared.layout.leaves import Leaf
from trl_shared.ring.schema import Schema, Settings, name_of_key
from trl_shared.rows.backend import TORCH
from trl_shared.rows.containers import build
from trl_shared.rows.tensordict_private import entries
from trl_shared.tensors.allocators import FRESH, Allocator, Recipes, Shape, recipe, remember
from trl_shared.tensors.pool import Pool
from trl_shared.tensors.torch_private import empty_strided


class TensorLayout(Layout):
    backend = TORCH

    def __init__(self, schema: Schema, *settings: Settings) -> None:
        super().__init__(schema, *settings)
        root = self.root
        self.is_tensordict = getattr(root, "kind", None) == "tensordict" and not getattr(
            root, "class_name", None
        )
        self.has_ragged_matrices = any(len(column.sizes) > 1 for column in schema.columns)
        self._recipes: dict[tuple[Shape, bool], Recipes] = {}

    def recipes(self, lead: Shape, by_lane: bool = False) -> Recipes:
        """For rows, or with `by_lane` for single transitions, as the ring holds them."""
        if (found := self._recipes.get((lead, by_lane))) is None:
            skip, dtypes = len(self.lanes) * by_lane, enumerate(self.dtypes)
            found = tuple(recipe(lead + self.shape_in_ring(c)[skip:], dtype) for c, dtype in dtypes)
            remember(self._recipes, (lead, by_lane), found)
        return found

    def allocate(
        self,
        lead: Shape,
        columns: Sequence[int] | None = None,
        by_lane: bool = False,
        allocator: Allocator = FRESH,
    ) -> list[Tensor]:
        recipes = self.recipes(lead, by_lane)
        if columns is None:
            return allocator.allocate(recipes)
        return allocator.allocate((*map(recipes.__getitem__, columns),))

    def batch_template(self, lead: Shape, pool: Pool, labels: int, keys: Sequence[Key] = ()) -> Any:
        """The usual batch, with a column's number and allocator in place of each tensor, for
        `Core.draw` to fill. None if the rows need more work than copying.

        Args:
            labels: how many of `LABELS` it has.
            keys: makes it a flat dict of only these, and "index".
        """
        if self.lanes or self.batch_shape or self.schema.varying or not self.is_tensordict:
            return None
        if not all(map(_needs_only_copying, tree.nodes(self.root))):
            return None
        if any(self.column_of(name) is not None for name in LABELS):  # a plain buffer wrote it
            return None
        leaves = list(enumerate(pool.makers(self.recipes(lead))))
        new_label = partial(empty_strided, *recipe(lead, torch.int64))
        found = {name: (n, new_label) for n, name in enumerate(LABELS[:labels], len(leaves))}
        if keys:
            nodes = {key: tree.find(self.root, as_key(key) or (key,)) for key in keys}
            chosen = {key: leaves[node.columns[0]] for key, node in nodes.items()}
            return chosen | {LABELS[0]: found[LABELS[0]]}, len(leaves)
        entries(template := build(self.root, leaves, torch.Size(lead))).update(found)
        return template, len(leaves)


def _needs_only_copying(node: tree.Node) -> bool:
    if isinstance(node, tree.Keyed):
        return node.kind in ("tensordict", "dict") and not (node.class_name or node.names)
    return type(node) is Leaf


def _ragged_keys(stored: TensorLayout | None) -> list[Key]:
    return [leaf.key for leaf in stored.leaves if leaf.is_ragged] if stored else []


def reshaped(data: Any, stored: TensorLayout, form: RaggedForm) -> Any:
    """A lazy stack of rows, which may have gained keys, in another form."""
    settings = Settings.checked(1, ragged=_ragged_keys(stored))
    layout = TensorLayout.infer(data, settings, BatchForm())
    tensors, rows = layout.columns_of(data, BatchForm())
    return build(layout.root, tensors, torch.Size([rows]), form)


def clean(
    data: Any, ndim: int, batched: bool, settings: Settings, stored: TensorLayout | None
) -> tuple[Any, set[Key]]:
    """Dicts, arrays and lists of rows as the TensorDict that they stand for; and the keys whose
    values were Python's integers."""
    dtypes = dict(settings.dtypes)
    for dtype, _, key in stored._specs if stored else ():
        if dtype is torch.float64:  # Python's floats stay whole
            dtypes.setdefault(name_of_key(key), "float64")
    form = BatchForm(batched, labelled=True)
    settings = Settings.checked(
        1,
        ndim,
        optional=settings.optional,
        dtypes=dtypes.items(),
        ragged=[*settings.ragged, *_ragged_keys(stored)],
    )
    layout = TensorLayout.infer(data, settings, form)
    tensors, rows = layout.columns_of(data, form)
    pairs = zip(layout.leaves, layout.schema.columns, strict=True)
    integers = {leaf.key for leaf, column in pairs if column.may_widen}
    return build(layout.root, tensors, torch.Size([rows] * batched + [*layout.lanes])), integers

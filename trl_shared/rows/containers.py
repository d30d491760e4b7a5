"""Builds users' containers from the columns that were read."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, is_tensorclass
from torch import Tensor

from trl_shared.layout import tree
from trl_shared.layout.classes import is_named_tuple
from trl_shared.layout.forms import (
    AS_PADDED,
    AS_STACK,
    JAGGED,
    LENGTHS,
    PADDED,
    STACK,
    RaggedForm,
    as_padded,
    check_room_for_lengths,
)
from trl_shared.layout.leaves import Leaf, RaggedLeaf, Text, Whole
from trl_shared.rows import ragged
from trl_shared.rows.backend import TORCH
from trl_shared.rows.tensordict_private import (
    PYTREE_NODES,
    entries,
    new_non_tensor,
    new_stack,
    new_tensorclass,
    new_tensordict,
    set_in_new,
    tensorclass_parts,
)
from trl_shared.rows.value_codecs import container_class
from trl_shared.tensors.torch_private import CPU, Offsets

Tensors = Sequence[Any] | Mapping[int, Any]  # by column

_NO_SHAPE = torch.Size()


def build(node: tree.Node, tensors: Tensors, lead: torch.Size, form: RaggedForm = AS_STACK) -> Any:
    """The container that `node` stands for. `lead` is the shape of the rows and their lanes."""
    return _ragged(node, tensors, lead, form) if node.is_ragged else _dense(node, tensors, lead)


@torch.compiler.disable  # it passes addresses
def _ragged(node: tree.Node, tensors: Tensors, lead: torch.Size, form: RaggedForm) -> Any:
    leaves = node.leaves
    if form.kind == STACK and lead.numel():
        return _stacked(node, {n.column: _listed(n, tensors[n.column]) for n in leaves}, lead, 0)

    columns, lengths, offsets = {}, {}, dict[bytes, Offsets]()
    for leaf in leaves:
        value = tensors[leaf.column]
        if isinstance(leaf, RaggedLeaf) and form.kind == JAGGED:
            value = ragged.as_jagged(value, leaf.key, offsets)
        elif isinstance(leaf, RaggedLeaf):
            chosen = form if form.kind == PADDED else AS_PADDED  # a stack of no rows has no keys
            value, lengths[leaf.key[len(node.key) :]] = as_padded(TORCH, value, leaf.key, chosen)
        columns[leaf.column] = value
    data = _dense(node, columns, lead)
    if form.kind == PADDED and lengths and isinstance(node, tree.Keyed) and not node.class_name:
        check_room_for_lengths(node)
        _add_lengths(data, lengths)
    return data


def _add_lengths(data: Any, lengths: dict[Any, Tensor]) -> None:
    is_dict = isinstance(data, dict)
    for key, tensor in lengths.items():
        place = data if is_dict else entries(data)
        for name in (LENGTHS, *key[:-1]):
            if name not in place:
                place[name] = {} if is_dict else new_tensordict({}, data.batch_size)
            place = place[name] if is_dict else entries(place[name])
        place[key[-1]] = tensor


def _dense(node: tree.Node, tensors: Tensors, lead: torch.Size) -> Any:
    if isinstance(node, Leaf):
        value = tensors[node.column]
        return _text(node, _listed(node, value), value.shape) if isinstance(node, Text) else value
    if isinstance(node, tree.Ordered):
        return _ordered(node, [_dense(child, tensors, lead) for child in node.children])
    values = {}
    for name, child in node.children.items():
        values[name] = (
            tensors[child.column] if type(child) is Leaf else _dense(child, tensors, lead)
        )
    return _keyed(node, values, lead + node.batch_shape if node.batch_shape else lead)


def _listed(leaf: Leaf, value: Any) -> Any:
    """In a form that is quick to take apart row by row."""
    if isinstance(leaf, Text):
        return value.objects((TORCH.containers if leaf.is_ragged else TORCH.values).decode)[()]
    return ragged.as_lists(value) if leaf.is_ragged else value


def _stacked(node: tree.Node, columns: dict[int, Any], lead: torch.Size, done: int) -> Any:
    """`columns` lack the first `done` of the batch dimensions within a row."""
    if isinstance(node, Leaf):
        value = columns[node.column]
        if not isinstance(node, Text):
            return value
        return _text(node, value, getattr(value, "shape", ())[: len(lead) + node.inner_ndim - done])
    if isinstance(node, tree.Ordered):
        return _ordered(node, [_stacked(child, columns, lead, done) for child in node.children])

    shape = lead + node.batch_shape[done:]
    if node.is_ragged and node.kind == "tensordict" and shape:
        parts = (columns[column] for column in node.columns)
        rows = zip(*(p.unbind() if type(p) is Tensor else p for p in parts), strict=True)
        members = [
            _stacked(node, dict(zip(node.columns, row, strict=True)), lead[1:], done + (not lead))
            for row in rows
        ]
        if node.class_name:
            members = [tensorclass_parts(member)[0] for member in members]
        return _of_class(node, new_stack(members, 0) if members else new_tensordict({}, shape))

    values = {}
    for name, child in node.children.items():
        is_plain = type(child) is Leaf or type(child) is RaggedLeaf
        value = columns[child.column] if is_plain else _stacked(child, columns, lead, done)  # type: ignore[union-attr]
        if value is not None or type(child) is not Whole:
            values[name] = value
    return _keyed(node, values, _fitted(values, node.varies) if node.varies else shape)


def _fitted(values: dict[str, Any], ndim: int) -> torch.Size:
    """The batch size of one row's container, which a missing value does not tell."""
    shapes = [value.shape for value in values.values()] or [[0] * ndim]
    shape = torch.Size(next(filter(all, shapes), shapes[0])[:ndim])
    for name, value in values.items():
        if type(value) is Tensor and value.shape[:ndim] != shape and not value.numel():
            values[name] = value.new_zeros(shape + value.shape[ndim:])  # a late column
    return shape


def _ordered(node: tree.Ordered, items: list[Any]) -> Any:
    if is_named_tuple(cls := _class_of(node)):
        return cls._make(items)
    return PYTREE_NODES[cls].unflatten_fn(items, node.context)


def _keyed(node: tree.Keyed, values: dict[Any, Any], shape: torch.Size) -> Any:
    if node.kind != "tensordict":
        return values if node.kind == "dict" else OrderedDict(values)
    names = [*[None] * len(shape), *node.names][-len(shape) :] if node.names and shape else None
    return _of_class(node, new_tensordict(values, shape, names))


def _of_class(node: tree.Keyed, tensordict: Any) -> Any:
    return new_tensorclass(_class_of(node), tensordict) if node.class_name else tensordict


def _class_of(node: tree.Keyed | tree.Ordered) -> Any:
    if node.cls is None:
        node.cls = container_class(str(node.class_name))
    return node.cls


def _text(leaf: Text, values: Any, shape: Sequence[int]) -> Any:
    """`values` is an array of objects in that shape, or with no dimensions the one value."""
    if not leaf.is_wrapped or (leaf.is_ragged and not shape):
        return values
    if not shape:
        return new_non_tensor(values, _NO_SHAPE)
    if tuple(shape) == (0,):
        return NonTensorStack(stack_dim=0, device=CPU)
    if not math.prod(shape):
        return new_non_tensor(None, torch.Size(shape))
    members = [_text(leaf, item, shape[1:]) for item in values]
    return (
        TORCH.stack_containers(members, 0)
        if leaf.is_ragged
        else new_stack(members, 0, NonTensorStack)
    )


def spread(values: Tensor, shape: torch.Size) -> Tensor:
    """One value per row, repeated over the row's own batch dimensions."""
    if (extra := len(shape) - values.ndim) <= 0:
        return values
    return values[(..., *[None] * extra)].expand(shape)


def set_per_row(data: Any, key: Any, values: Any) -> None:
    """For what `build` has made, and a tensor or lists with a value for each row."""
    if type(data) is TensorDict and type(values) is Tensor and values.ndim >= len(data.batch_size):
        set_in_new(data, key, values)
    elif type(data) is LazyStackedTensorDict and getattr(values, "ndim", 1) > data.stack_dim:
        parts = values if type(values) is list else values.unbind(data.stack_dim)
        for member, part in zip(data.tensordicts, parts, strict=True):
            set_per_row(member, key, part)
    elif type(data) is LazyStackedTensorDict:
        for member in data.tensordicts:
            set_per_row(member, key, values)
    elif is_tensorclass(data):
        set_per_row(tensorclass_parts(data)[0], key, values)
    else:
        set_in_new(data, key, spread(values, data.batch_size) if type(values) is Tensor else values)

"""Puts "index", and a sampler's other info, into users' TensorDicts."""

import contextlib
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from trl_shared.rows.containers import set_per_row, spread
from trl_shared.rows.tensordict_private import entries, set_in_new, try_set_per_row
from trl_shared.tensors.threads import on_one_thread
from trl_shared.tensors.torch_private import CPU


def try_label(data: Any, index: Tensor) -> bool:
    """The fast path of `label`."""
    if is_set := try_set_per_row(data, "index", index):
        entries(data).pop("index_generation", None)  # that of the place it was sampled from
    return is_set


def label(buffer: Any, data: Any, index: Tensor, batched: bool) -> None:
    """Tells written rows where they went. They are committed, so a batch that cannot take the
    label goes without (G5)."""
    if type(data) is dict or not _is_in_memory(data):
        return
    shape, time_dim = data.batch_size, buffer._dim_extend * batched
    if buffer._storage.ndim > 1 and index.numel():
        lanes = buffer._storage._rows.layout.lanes
        index = index.reshape(*[-1] * batched, *lanes, 1 + len(lanes)).transpose(0, time_dim)
    elif time_dim:
        return
    with contextlib.suppress(RuntimeError):  # locked, in whole or in part
        if type(data) is LazyStackedTensorDict and not data.stack_dim and index.ndim == 1:
            for member, slot in zip(data.tensordicts, index.unbind(), strict=False):
                if not try_label(member, slot):
                    label(buffer, member, slot, False)
        elif _fits(index, shape):
            data.set("index", spread(index, shape)).pop("index_generation", None)


def _is_in_memory(data: Any) -> bool:
    """Other kinds of TensorDict write through to a file or a server."""
    if isinstance(data, LazyStackedTensorDict):
        return all(map(_is_in_memory, data.tensordicts))
    return isinstance(data, TensorDict) and not data.is_memmap()


def add_info(data: Any, info: dict[Any, Any], is_as_built: bool) -> None:
    """A sample `is_as_built` if no user's code has touched it or its info. It needs no checks."""
    set_info: Any = _set_checked
    if is_as_built:
        set_info = set_in_new if type(data) is TensorDict else set_per_row
    for key, value in info.items():
        set_info(data, key, _stacked(value) if type(value) is tuple else value)


def _stacked(coordinates: tuple[Tensor, ...]) -> Tensor:
    if len(coordinates) == 1:
        only = coordinates[0]
        return torch.from_numpy(only.numpy()[..., None]) if only.is_cpu else only[..., None]
    return on_one_thread(lambda: torch.stack(coordinates, -1))


def _fits(label: Tensor, shape: torch.Size) -> bool:
    return label.shape == shape or label.shape[: len(shape)] == shape[: label.ndim]


def _set_checked(data: Any, key: Any, value: Any) -> None:
    if type(value) is Tensor and type(key) is str and try_set_per_row(data, key, value):
        return
    if not isinstance(data, TensorDictBase):
        return
    value = value if isinstance(value, Tensor) else torch.as_tensor(value, device=CPU)
    if not _fits(value, data.batch_size):
        raise RuntimeError(
            f"Failed to set the metadata {key!r}, as a transform changed the batch's shape to "
            f"{tuple(data.batch_size)}; use a ReplayBuffer and sample(return_info=True)"
        )
    with data.unlock_() if data.is_locked else contextlib.nullcontext():
        if type(data) is LazyStackedTensorDict and data.device == CPU:
            return set_per_row(data, key, value)
        data.set(key, spread(value, data.batch_size))

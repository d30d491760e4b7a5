"""The flags that let a batch be split into its slices, even where two of one episode meet."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_shared.layout.keys import as_key
from trl_shared.rows.containers import spread
from trl_shared.rows.layout import TensorLayout
from trl_shared.tensors.torch_private import CPU


class Edges(NamedTuple):
    """One flag per step of a batch of slices. Those of whole slices are kept, so change none."""

    starts: Tensor  # with a last dimension of 1, as TorchRL's flags have
    ends: Tensor  # likewise
    real: Tensor  # not padding
    breaks: Tensor  # ends and padding

    @staticmethod
    def of(shape: torch.Size, length: int, lengths: Tensor | None) -> "Edges":
        return _whole(shape, length) if lengths is None else _edges(shape, length, lengths)

    def only(self, kept: Tensor) -> "Edges":
        return Edges(*(flags[kept] for flags in self))


def _edges(shape: torch.Size, length: int, lengths: Tensor) -> Edges:
    steps, last = torch.arange(length, device=CPU), lengths[:, None] - 1
    real = steps <= last
    starts, ends = (flags.view(*shape, 1) for flags in (real & (steps == 0), steps == last))
    return Edges(starts, ends, real.view(shape), (steps >= last).view(shape))


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _whole(shape: torch.Size, length: int) -> Edges:
    return _edges(shape, length, torch.full((shape.numel() // length,), length, device=CPU))


def markers(
    sampler: Any, layout: TensorLayout, tensors: list[Tensor], edges: Edges
) -> dict[Any, Any]:
    """Those of `SliceSampler`, by its settings. `tensors` are the batch's columns."""

    def stored(key: Any) -> Tensor | None:
        column = layout.column_of(key)
        return None if column is None else tensors[column]

    found = {}
    if sampler.output_layout == "batch_time":
        found[sampler.slice_end_key] = _copy(edges.ends)
    elif sampler.truncated_key is not None:
        truncated_key, done_key, terminated_key = _end_keys(sampler.truncated_key)
        done, terminated = stored(done_key), stored(terminated_key)
        found[truncated_key] = _copy(edges.ends)
        found[done_key] = _copy(edges.ends) if done is None else _raised(done, edges.ends)
        found[terminated_key] = _lowered(edges.ends) if terminated is None else terminated
    if (is_init := stored(sampler.init_key)) is not None:
        found[sampler.init_key] = _raised(is_init, edges.starts)
    return found


@functools.cache
def _end_keys(truncated_key: Any) -> tuple[Any, ...]:
    parent = (as_key(truncated_key) or ())[:-1]
    return truncated_key, *((*parent, name) if parent else name for name in ("done", "terminated"))


def _copy(flags: Tensor) -> Tensor:
    """Between two draws each of torch's operators leaves the cache, and NumPy's are smaller."""
    return torch.from_numpy(flags.numpy().copy())


def _lowered(flags: Tensor) -> Tensor:
    return torch.from_numpy(np.zeros(flags.shape, bool))


def _raised(flags: Tensor, where: Tensor) -> Tensor:
    if flags.dtype is torch.bool and flags.shape == where.shape:
        return torch.from_numpy(flags.numpy() | where.numpy())
    return flags.masked_fill(spread(where[..., 0], flags.shape), True)

"""Keeps transforms that read a row's neighbours in a batch from reading across a break.

`CatFrames` and `NextStateReconstructor` take rows that lie side by side for consecutive steps,
unless a done flag or an id says otherwise. Neither shows the end of a slice, or another writer.
"""

import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs.transforms import CatFrames, Compose, NextStateReconstructor

from trl_shared.replay.samplers.episode_keys import USUAL_IDS
from trl_shared.rows.containers import spread
from trl_shared.rows.rows import Rows

_BREAK = "trl_shared_break"


def are_read_by(transform: Any) -> bool:
    if type(transform) is Compose:
        return any(map(are_read_by, transform.transforms))
    return isinstance(transform, NextStateReconstructor) or (
        isinstance(transform, CatFrames) and not transform.as_inverse
    )


def breaks_between(rows: Rows, places: Tensor) -> Tensor:
    """Along the last dimension, where the next row is not the next that the same writer wrote.

    A place is `ticket * lanes + lane`.
    """
    layout = rows.layout
    tickets = places // layout.lane_count
    streams, generations = rows.streams((tickets % layout.schema.capacity).contiguous())
    is_there = generations == tickets // layout.schema.capacity
    breaks = torch.ones_like(places, dtype=torch.bool)
    breaks[..., :-1] = (places.diff() != layout.lane_count) | (streams.diff() != 0)
    breaks[..., :-1] |= ~(is_there[..., :-1] & is_there[..., 1:])
    return breaks


def id_changes(data: TensorDictBase) -> Tensor | None:
    """Between neighbours along the last dimension, if the batch has trajectory ids."""
    for key in USUAL_IDS:
        if isinstance(ids := data.get(key, None), Tensor) and ids.numel() == data.shape.numel():
            ids = ids.reshape(data.shape)
            return ids[..., 1:] != ids[..., :-1]
    return None


def forward(transform: Any, data: Any, breaks: Tensor) -> Any:
    """`transform(data)`. The breaks count as done flags for those transforms, and no others."""
    is_unchanged = isinstance(data, TensorDictBase) and data.batch_size == breaks.shape
    if not (is_unchanged and are_read_by(transform)):
        return transform(data)
    if type(transform) is Compose:
        for step in transform.transforms:
            data = forward(step, data, breaks)
        return data

    breaks = breaks.to(data.device or breaks.device)
    if (changes := id_changes(data)) is not None:  # one writer may run several environments
        breaks = breaks | torch.cat([changes, breaks[..., -1:]], -1)
    key = ("next", _BREAK)
    # A copy, as other threads may be using the transform.
    stand_in = copy.copy(transform)
    if isinstance(transform, CatFrames):
        done_key, stand_in.done_key = ("next", transform.done_key), _BREAK
    else:
        done_key, stand_in.done_key = transform.done_key, key
    done = None if done_key is None else data.get(done_key, None)
    flags = breaks[..., None] if done is None else done.bool() | spread(breaks, done.shape)
    return stand_in(data.set(key, flags)).del_(key)

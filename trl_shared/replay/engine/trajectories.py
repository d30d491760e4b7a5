"""Whole episodes, for `query` and `export`. Each is one writer's, with its steps in order."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from torchrl.data import TensorStorage

from trl_shared.replay.compat.torchrl_private import StorageDataset, query_source
from trl_shared.replay.compat.unsupported import refusal_of_episodes
from trl_shared.replay.samplers.episode_keys import find_episode_columns, step_column
from trl_shared.replay.samplers.episode_slices import in_order
from trl_shared.ring.sampler_index import EpisodeColumns, Integers, SamplerParams
from trl_shared.ring.streams import number_of
from trl_shared.rows.backend import as_bits
from trl_shared.rows.containers import spread
from trl_shared.rows.episodes import read_steps
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows

_IDS = ("collector", "traj_ids"), "traj_ids", "episode"
_FLAGS = "done", "terminated", "truncated"
_NUMBER = "trl_shared.episode"


def query(buffer: Any, predicate: Any, trajectory_key: Any) -> list[Any]:
    rows = buffer._storage._rows
    if not rows.store.size():
        return []
    columns = _columns(_layout(rows, "query"), trajectory_key)
    source, numbers = rows.retry_if_emptied(lambda: _episodes(rows, columns, in_order))
    source = buffer._storage._on_device(source.set(_NUMBER, spread(numbers, source.batch_size)))
    transforms = list(buffer._transform.transforms) if buffer._transform else []
    found: list[Any] = query_source(
        source, transforms=transforms, predicate=predicate, trajectory_key=_NUMBER
    )
    for trajectory in found:
        trajectory.data.pop(_NUMBER, None)
    return found


def export(rows: Rows, trajectory_key: Any, step_key: Any) -> Any:
    """By id and step. If writers use the same ids, each id's second use follows all the first."""
    if not rows.store.size():
        return Subset((), [])  # type: ignore[arg-type]
    layout = _layout(rows, "export")
    columns = EpisodeColumns(step_column(layout, trajectory_key), step_column(layout, step_key))

    def by_id(rows: Rows, listed: Integers) -> Integers:
        # Writers replace an episode's last step last. Its generation vouches for the stream too.
        streams = rows.streams(torch.from_numpy(listed[:, 2] // layout.lane_count))[0].numpy()
        last = [
            read_steps(rows, listed[:, 2], listed[:, 3], [c]) for c in (columns.id, columns.step)
        ]
        is_left = last[-1].is_intact
        listed, streams = listed[is_left], streams[is_left]
        ids, steps = (read.tensors[0].view(-1).numpy()[is_left].astype(np.int64) for read in last)
        steps -= listed[:, 4] - 1
        slots, lanes = np.divmod(listed[:, 0], layout.lane_count)
        shards = np.searchsorted(getattr(rows.store, "offsets", [0]), slots, "right")
        keys = np.stack([ids, shards, number_of(streams), streams, lanes], 1)
        uses, use = np.unique(keys, axis=0, return_inverse=True)
        earlier_uses = np.arange(len(uses)) - np.searchsorted(uses[:, 0], uses[:, 0])
        order = np.lexsort([slots, listed[:, 1], steps, ids, earlier_uses[use.ravel()]])
        ordered: Integers = listed[order]
        return ordered

    data = rows.retry_if_emptied(lambda: _episodes(rows, columns, by_id))[0].exclude("index")
    return Subset(StorageDataset(TensorStorage(data), share_memory=False), range(len(data)))


def _layout(rows: Rows, method: str) -> TensorLayout:
    if rows.store.is_ranked:
        raise refusal_of_episodes()
    if getattr((layout := rows.refresh()).root, "kind", None) != "tensordict":
        raise TypeError(f"{method}() by trajectory requires a tensordict-backed storage")
    return layout


def _columns(layout: TensorLayout, key: Any) -> EpisodeColumns:
    """By the keys that TorchRL's `query` looks for."""

    def present(keys: Any) -> list[Any]:
        return [key for key in keys if layout.column_of(key) is not None]

    if key is not None and not present([key]):
        raise KeyError(f"trajectory_key {key!r} not found in data; pass a key that the rows have")
    ids = present(_IDS if key is None else [key])
    flags = present(("next", flag) for flag in _FLAGS) or present(_FLAGS)
    if not (ids or flags):
        raise KeyError(
            "Cannot split data into trajectories, as the rows have no id and no done flag; pass "
            "trajectory_key"
        )
    if not ids:
        warnings.warn(
            f"No trajectory id entry was found, so each writer's rows are split at {flags}; pass "
            "trajectory_key if a batch holds several environments",
            stacklevel=4,
        )
    settings = {"end_key": None, "cross_resets": False, "fragmented": False, "_fetch_traj": True}
    traj_key = ids[0] if ids else None
    return find_episode_columns(
        layout, SimpleNamespace(traj_key=traj_key, end_keys=flags, **settings)
    )


def _episodes(rows: Rows, columns: EpisodeColumns, ordered: Any) -> tuple[Any, torch.Tensor]:
    """A copy of every step, episode after episode, and the number of each step's episode."""
    index, params = rows.store.new_index(False, columns), SamplerParams()
    listed = ordered(rows, index.episodes(params))
    numbers = np.arange(len(listed)).repeat(counts := listed[:, 4])
    # From the last step, which writers replace last.
    offsets = np.arange(numbers.size) + 1 - np.cumsum(counts)[numbers]
    found = index.locate(params, listed[numbers, 2], listed[numbers, 3], offsets[:, None])
    steps = read_steps(rows, found.cells[:, 0], found.generations[:, 0])

    # An episode starts after the last of its steps that has been replaced meanwhile.
    is_gone = ~steps.is_intact | (offsets < -found.before)
    last_gone = np.full(len(listed), -1)
    np.maximum.at(last_gone, numbers[is_gone], np.flatnonzero(is_gone))
    tensors, cells = steps.tensors, torch.from_numpy(steps.cells)
    if is_gone.any():
        kept = np.flatnonzero(np.arange(numbers.size) > last_gone[numbers])
        tensors = [as_bits(tensor)[kept].view(tensor.dtype) for tensor in tensors]
        cells, numbers = cells[kept], numbers[kept]
    data = rows.build(tensors, rows.coordinates(cells)[0], by_lane=True)
    return data, torch.from_numpy(numbers)

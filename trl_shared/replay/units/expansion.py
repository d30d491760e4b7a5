"""Expands drawn steps into others of their episodes, and draws anew where writers interfere."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import is_leaf_nontensor

from trl_shared.replay.samplers.base import IndexedSampler, Sample
from trl_shared.replay.samplers.episode_keys import find_episode_columns
from trl_shared.ring.errors import DeadSlot, NoRows
from trl_shared.ring.sampler_index import EpisodeColumns, Integers, Located
from trl_shared.rows.episodes import Steps
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline


class Anchors(NamedTuple):
    """What a sampler drew."""

    data: Any
    info: dict[Any, Any]  # without the labels
    labels: dict[str, Any]  # "index" and "index_generation"
    cells: Integers
    generations: Integers
    generator: torch.Generator | None

    @classmethod
    def of(cls, rows: Rows, sample: Sample, generator: torch.Generator | None) -> "Anchors":
        data, info, _ = sample
        index, generations = info.pop("index"), info.pop("index_generation")
        cells, *lanes = (part.numpy() for part in (index if type(index) is tuple else [index]))
        if generations.ndim != 1 or len(lanes) != len(rows.layout.lanes):
            raise ValueError(
                "sample units and hindsight need a flat batch of single transitions; give the "
                "sampler output_layout='flat'"
            )
        for lane, size in zip(lanes, rows.layout.lanes, strict=True):
            cells = cells * size + lane
        labels = {"index": index, "index_generation": generations}
        return cls(data, info, labels, cells, generations.numpy(), generator)


class Expanded(NamedTuple):
    """A batch that has equally many rows for each anchor."""

    data: Any
    info: dict[Any, Any]
    is_usable: Any  # per anchor


class Expansion(IndexedSampler):
    """Its index has the episodes that `end_keys` end; or with none, each writer's stream."""

    @property
    def size(self) -> int:
        """The rows for each anchor."""
        return 1

    def end_keys(self) -> list[Any]:
        return []

    def _episode_columns(self, layout: TensorLayout) -> EpisodeColumns:
        if not (end_keys := self.end_keys()):
            return EpisodeColumns()
        settings = {"traj_key": None, "cross_resets": False, "fragmented": False}
        return find_episode_columns(
            layout, SimpleNamespace(end_keys=end_keys, _fetch_traj=True, **settings)
        )

    def locate(self, rows: Rows, anchors: Anchors, offsets: Any = None) -> Located:
        index, params = self._index_of(rows), self._params(rows, 0)
        return index.locate(params, anchors.cells, anchors.generations, offsets)

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        raise NotImplementedError

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        return True

    def finish(self, info: dict[Any, Any], count: int) -> None:
        """Adds what depends on an anchor's place in the whole batch."""


def as_expanded(rows: Rows, anchors: Anchors, steps: Steps, info: dict[str, Any]) -> Expanded:
    """The arrays of `info` have the shape (anchors, steps)."""
    cells, count = torch.from_numpy(steps.cells), len(steps.cells)
    found = repeated(anchors.info, count // len(anchors.cells))
    for key, value in info.items():
        found[key] = torch.from_numpy(value.reshape(count, *value.shape[2:]))
    index = rows.coordinates(cells)
    found["index"] = index if rows.layout.lanes else cells
    found["index_generation"] = torch.from_numpy(steps.generations)
    return Expanded(rows.build(steps.tensors, index[0], by_lane=True), found, steps.is_intact)


def repeated(info: dict[Any, Any], times: int) -> dict[Any, Any]:
    return {k: v.repeat_interleave(times, 0) if _is_per_row(v) else v for k, v in info.items()}


def unchanged(anchors: Anchors) -> dict[Any, Any]:
    """The info of a batch that has the anchors' own rows."""
    return anchors.info | anchors.labels


def draw_expanded(
    storage: Any,
    expansion: Expansion,
    count: int,
    draw: Callable[[int], Anchors],
    is_divisible: bool,
    tops_up: bool,
) -> Sample:
    """Never starts the whole batch again unless it must, as busy writers could starve that.

    Args:
        is_divisible: whether anchors are independent, so that some may be left out.
        tops_up: whether to draw others in their place.
    """
    parts: list[Expanded] = []
    left, deadline = count, None
    while left > 0 and (tops_up or not parts):
        try:
            found = expansion.expand(storage, draw(left))
        except DeadSlot:  # emptied or evicted meanwhile
            _check_time(deadline := deadline or Deadline(DEFAULT_TIMEOUT))
            parts, left = [], count
            continue
        if np.count_nonzero(found.is_usable) == found.is_usable.size:
            parts.append(found)
            break
        if is_divisible and found.is_usable.any():
            parts.append(_only_usable(found))
            left -= int(found.is_usable.sum())
        elif not expansion.can_sample(storage, left):
            raise NoRows(
                "No step has all of its successors yet. To wait for one, use sample(wait=True)."
            )
        else:
            _check_time(deadline := deadline or Deadline(DEFAULT_TIMEOUT))
    data, info, _ = parts[0] if len(parts) == 1 else _joined(parts)
    expansion.finish(info, sum(part.is_usable.size for part in parts))
    return data, info, None


def _check_time(deadline: Deadline) -> None:
    if not deadline.interval():
        raise TimeoutError(
            f"for {deadline.timeout} s, writers replaced steps before the rest of their episodes "
            "could be read; use a larger buffer"
        ) from None


def _is_per_row(value: Any) -> bool:
    return type(value) is tuple or bool(getattr(value, "ndim", 0))


def _only_usable(found: Expanded) -> Expanded:
    size = len(found.info["index_generation"]) // found.is_usable.size
    kept = torch.from_numpy(np.flatnonzero(found.is_usable.repeat(size)))

    def select(value: Any) -> Any:
        return tuple(map(select, value)) if type(value) is tuple else value[kept]

    info = {key: select(v) if _is_per_row(v) else v for key, v in found.info.items()}
    return Expanded(found.data[kept], info, found.is_usable[found.is_usable])


def _joined(parts: list[Expanded]) -> Expanded:
    def join(values: Any) -> Any:
        if type(values[0]) is tuple:
            return tuple(map(torch.cat, zip(*values, strict=True)))
        return torch.cat(values) if _is_per_row(values[0]) else values[0]

    # A late column may have come between two parts.
    keys = parts[0].data.keys(True, True, is_leaf=is_leaf_nontensor)
    data = torch.cat([parts[0].data, *(part.data.select(*keys) for part in parts[1:])])
    info = {key: join([part.info[key] for part in parts]) for key in parts[0].info}
    return Expanded(data, info, None)

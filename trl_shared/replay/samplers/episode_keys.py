"""Finds the columns that tell episodes apart, by `SliceSampler`'s settings."""

import math
import warnings
from typing import Any

from trl_shared.layout.keys import describe
from trl_shared.ring.sampler_index import MAX_ENDS, MAX_EPISODE_CELLS, NO_COLUMN, EpisodeColumns
from trl_shared.rows.layout import TensorLayout

USUAL_IDS = ("collector", "traj_ids"), "episode"


def find_episode_columns(layout: TensorLayout, sampler: Any) -> EpisodeColumns:
    if (cells := layout.schema.capacity * layout.lane_count) > MAX_EPISODE_CELLS:
        raise ValueError(
            f"slices need a max_size of at most {MAX_EPISODE_CELLS:,}, not {cells:,}; split the "
            "buffer"
        )
    end_keys = [key for key in sampler.end_keys or [sampler.end_key] if _has(layout, key)]
    if len(end_keys) > MAX_ENDS:
        raise ValueError(f"end_keys has {len(end_keys)} keys; combine them into {MAX_ENDS} at most")
    id_keys = USUAL_IDS if sampler.traj_key is None else [sampler.traj_key]
    id_key = next((key for key in id_keys if _has(layout, key)), None)

    if sampler.cross_resets:
        episodes = EpisodeColumns(id=_column(layout, id_key or id_keys[0]))
        step = step_column(layout, sampler.step_key) if sampler.fragmented else NO_COLUMN
        return episodes._replace(step=step)
    by_flags = end_keys and not sampler._fetch_traj  # even then, ids keep environments apart
    if id_key is not None and not (by_flags and not _is_one_number(layout, id_key)):
        sampler.traj_key = id_key
        # A writer may use an id again once its episode is done.
        ends = tuple(_column(layout, key) for key in end_keys if _is_one_number(layout, key))
        episodes = _signs_of_a_break(layout)._replace(id=_column(layout, id_key), ends=ends)
        if sampler.fragmented:
            return episodes._replace(
                step=step_column(layout, sampler.step_key), next_step=NO_COLUMN
            )
        return episodes
    if sampler.fragmented or not end_keys:
        wanted = [*id_keys, *([] if sampler.fragmented else sampler.end_keys or [sampler.end_key])]
        raise KeyError(
            f"slices need one of the keys {wanted} to tell episodes apart, but the rows have "
            "none; pass the sampler a traj_key or an end_key that they have"
        )
    if sampler.traj_key is not None:
        warnings.warn(
            f"the rows have no traj_key {sampler.traj_key!r}, so episodes are found by "
            f"{end_keys} alone, and each flat batch counts as consecutive steps",
            stacklevel=2,
        )
    return _signs_of_a_break(layout)._replace(ends=tuple(_column(layout, key) for key in end_keys))


def flag_columns(layout: TensorLayout, sampler: Any) -> tuple[int, list[int], list[int]] | None:
    """The column of the ids, and those that start and that end episodes. None without ids."""
    id_keys = USUAL_IDS if sampler.traj_key is None else [sampler.traj_key]
    ids, starts, ends = (
        [_column(layout, key) for key in keys if _is_one_number(layout, key)]
        for keys in (id_keys, ["is_init"], sampler.end_keys or [sampler.end_key])
    )
    return (ids[0], starts, ends) if ids else None


def _signs_of_a_break(layout: TensorLayout) -> EpisodeColumns:
    """What TorchRL's InitTracker and StepCounter write shows a reset or a gap that no flag does."""
    start = _column(layout, "is_init") if _is_one_number(layout, "is_init") else NO_COLUMN
    counts = "step_count", ("next", "step_count")
    # With n-step returns, "next" is not the next row.
    if all(_is_one_number(layout, key) for key in counts) and not _has(layout, "steps_to_next_obs"):
        step, next_step = (_column(layout, key) for key in counts)
        if layout.dtypes[step] is layout.dtypes[next_step]:
            return EpisodeColumns(step=step, next_step=next_step, start=start)
    return EpisodeColumns(start=start)


def _has(layout: TensorLayout, key: Any) -> bool:
    return layout.column_of(key) is not None


def _is_one_number(layout: TensorLayout, key: Any) -> bool:
    column = layout.column_of(key)
    if column is None or column in layout.schema.coded:
        return False
    return math.prod(layout.shapes[column]) == layout.lane_count


def _column(layout: TensorLayout, key: Any) -> int:
    if (column := layout.column_of(key)) is None:
        raise KeyError(
            f"the sampler needs the key {key!r}, which the rows do not have; "
            "store it, or pass another"
        )
    if column in layout.schema.coded:
        raise TypeError(
            f"slices need plain numbers under {key!r}, not text, ragged=, compress= or dedup="
        )
    if not _is_one_number(layout, key) or layout.dtypes[column].is_complex:
        raise ValueError(
            f"{describe(layout.leaves[column].key)} has shape "
            f"{layout.shapes[column][len(layout.lanes) :]} per step, but slices need one real "
            "number; for batches of shape [envs, time], make the storage with ndim=2"
        )
    return column


def step_column(layout: TensorLayout, key: Any) -> int:
    if layout.dtypes[column := _column(layout, key)].is_floating_point:
        raise TypeError(f"{key!r} must hold integers, not {layout.dtypes[column]}")
    return column

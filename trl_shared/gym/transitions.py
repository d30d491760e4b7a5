"""The values of Gymnasium's spaces as rows, in TorchRL's layout."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from trl_shared.layout.values.casts import Shape, squeezed

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def new_ids(count: int) -> NDArray[np.int64]:
    """Random, so that no two writers need to agree on them. A double holds them too."""
    return np.frombuffer(os.urandom(8 * count), np.int64) & (1 << 53) - 1


def transitions(
    observation: Any, action: Any, following: Any, reward: Any, flags: tuple[Any, Any], ids: Any
) -> dict[str, Any]:
    """Each argument has a row for each transition. `flags` are terminated and truncated."""
    terminated, truncated = (np.array(flag, bool).reshape(-1, 1) for flag in flags)
    outcome = {
        "observation": following,
        "reward": np.array(reward, np.float32).reshape(len(ids), -1),
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    return {
        "observation": observation,
        "action": action,
        "next": outcome,
        "collector": {"traj_ids": ids},
    }


def _parts(space: Any) -> Any:
    is_tuple = isinstance(space, spaces.Tuple)
    return enumerate(space.spaces) if is_tuple else space.spaces.items()


def check_space(space: Any) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for _, part in _parts(space):
            check_space(part)
    elif not isinstance(space, (*_ARRAYS, spaces.Text)):
        raise TypeError(
            f"a {type(space).__name__} space cannot be recorded, as its values have no one shape; "
            "write those yourself, to a buffer with ragged="
        )


def copy_of(space: Any, value: Any, count: int) -> Any:
    """So many values as arrays of the space's dtypes. A Tuple's parts go under "0", "1"..."""
    if not isinstance(space, _ARRAYS):
        if isinstance(space, spaces.Text):
            return np.array(value, object).reshape(count)
        return {str(key): copy_of(part, value[key], count) for key, part in _parts(space)}
    given = np.asarray(value)
    array = given.astype(space.dtype, "C")
    if array.dtype != given.dtype and array.dtype.kind != "f" and (array != given).any():
        raise ValueError(f"a value of {given.dtype} does not fit its space, {space}; widen that")
    return in_shape(array, (count, *(space.shape or ())))


def in_shape(value: Any, shape: Shape) -> Any:
    """As an array. Only sizes of 1 may differ, since any other reshaping would scramble it."""
    if (found := (array := np.asarray(value)).shape) == shape:
        return array
    if (1, *found) != shape:
        check_shape(found, shape, "a step's value")
    return array.reshape(shape)


def check_shape(found: Shape, shape: Shape, what: str) -> None:
    if squeezed(found) != squeezed(shape):
        raise ValueError(
            f"{what} has the shape {tuple(found)}, but the environments' spaces need {shape}; "
            "correct the space or the value, and put an image's channels where the space has them"
        )


def mapped(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls it on the arrays at each place in dicts that are nested alike."""
    if type(trees[0]) is not dict:
        return function(*trees)
    return {key: mapped(function, *(tree[key] for tree in trees)) for key in trees[0]}


def changed(before: Any, after: Any) -> Any:
    """Which rows differ, in any of the arrays."""
    if type(before) is dict:
        return np.any([changed(before[key], after[key]) for key in before], 0)
    differs = (before != after) & (before == before)  # NaN differs from itself
    return differs.any(tuple(range(1, differs.ndim)))

"""Writes each step of an algorithm's environments as `Record` would."""

from typing import Any

import numpy as np
from gymnasium import spaces

from trl_shared.gym.transitions import in_shape, new_ids, transitions

_OUTCOME = "reward", "terminated", "truncated", "done"


def scale_of(space: Any) -> tuple[Any, Any] | None:
    """The middle and the half width. An algorithm scales actions to [-1, 1], and actors do not."""
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f" or not space.is_bounded():
        return None
    middle, half = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
    is_scaled = not middle.any() and (half == 1).all()
    return None if is_scaled else (middle, np.where(half, half, 1).astype(half.dtype))


class StepWriter:
    """Every step passes through the same arrays, so their layout is checked only once.

    Between two updates of a network, each call of NumPy or of Python finds the CPU's cache cold.
    """

    def __init__(self, rb: Any, states: Any, actions: Any, count: int, is_plain: bool) -> None:
        def blank(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {name: blank(part) for name, part in space.spaces.items()}
            return np.zeros((count, *space.shape), space.dtype)

        self._rb, self._count, self._is_plain, self._scale = rb, count, is_plain, scale_of(actions)
        now, following, zeros = blank(states), blank(states), np.zeros(count)
        self._action, self._ids = blank(actions), new_ids(count)
        self._rows = transitions(now, self._action, following, zeros, (zeros, zeros), self._ids)
        self._states = (
            [(name, now[name], following[name]) for name in now]
            if type(now) is dict
            else [(None, now, following)]
        )
        self._outcome = {key: self._rows["next"][key][:, 0] for key in _OUTCOME}
        self._ended = [False] * count
        self._store, self._streams = rb._storage._rows.store, rb._writer._streams
        self._addresses: list[int] | None = None

    def write(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> None:
        # If this step is lost, no episode must go on across the gap.
        ended, self._ended = self._ended, [True] * self._count
        for name, now, following in self._states:
            now[...] = in_shape(obs if name is None else obs[name], now.shape)
            # A call of `learn` may reset the environments, which only their observations show.
            if now.tobytes() != following.tobytes():
                moved = (a.tobytes() != b.tobytes() for a, b in zip(now, following, strict=True))
                ended = list(map(max, ended, moved))
            following[...] = in_shape(next_obs if name is None else next_obs[name], now.shape)
        self._action[...] = action.reshape(self._action.shape)
        if self._scale:
            self._action *= self._scale[1]
            self._action += self._scale[0]
        if any(ended):
            self._ids[ended] = new_ids(sum(ended))

        outcome = self._outcome
        outcome["reward"][...], outcome["done"][...] = reward, done
        if any(ends := outcome["done"].tolist()) or any(ended):
            cut = outcome["done"] & [info.get("TimeLimit.truncated", False) for info in infos]
            outcome["truncated"][...], outcome["terminated"][...] = cut, outcome["done"] ^ cut
        if self._addresses:
            self._store.append(self._addresses, self._count, streams=self._streams)
        else:
            self._write_checked()
        self._ended = ends

    def _write_checked(self) -> None:
        self._rb.extend(self._rows)
        found = self._is_plain and self._rb._storage._rows.layout.fast_match(self._rows, True, None)
        if found and not any(type(owner) is bytes for owner in found[0]):  # which a cast has made
            self._addresses = found[1]

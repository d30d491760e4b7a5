"""TorchRL's `Sequence` and `SubgoalTriplet`, within one writer's episode."""

from typing import Any

import numpy as np
import torch

from trl_shared.replay.units.expansion import Anchors, Expanded, Expansion, as_expanded
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.episodes import read_steps
from trl_shared.rows.rows import Rows
from trl_shared.tensors.torch_private import CPU


def _anchor_index(rows: Rows, anchors: Anchors, size: int) -> Integers:
    """With several lanes, its coordinates lie along a last dimension."""
    index = np.stack(anchors.labels["index"], -1) if rows.layout.lanes else anchors.cells
    return index[:, None].repeat(size, 1)


class Sequences(Expansion):
    def __init__(self, unit: Any) -> None:
        self._unit = unit

    @property
    def size(self) -> int:
        return int(self._unit.burn_in + self._unit.length + self._unit.bootstrap)

    def end_keys(self) -> list[Any]:
        unit = self._unit
        return (
            [] if unit.episode_boundary == "include_reset" or not unit.done_key else [unit.done_key]
        )

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        rows, unit, count = storage._rows, self._unit, len(anchors.cells)
        steps = np.arange(self.size)
        offsets = np.broadcast_to((steps - unit.burn_in) * unit.dilation, (count, self.size))
        if unit.episode_boundary == "stop":  # a window that passes the end moves back
            found = self.locate(rows, anchors)
            offsets = offsets - np.clip(offsets[:, -1] - found.after, 0, found.before)[:, None]
        found = self.locate(rows, anchors, offsets)
        info = {
            "step_in_sequence": (places := steps[None].repeat(count, 0)),
            "learning_mask": (places >= unit.burn_in) & (places < unit.burn_in + unit.length),
            "anchor_index": _anchor_index(rows, anchors, self.size),
            "validity_mask": (offsets >= -found.before[:, None])
            & (offsets <= found.after[:, None]),
        }
        return as_expanded(rows, anchors, read_steps(rows, found.cells, found.generations), info)

    def finish(self, info: dict[Any, Any], count: int) -> None:
        info["sequence_id"] = torch.from_numpy(np.arange(count).repeat(self.size))


class Triplets(Expansion):
    """For each anchor: its state, a subgoal, the goal after that, and the policy's goal."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit

    @property
    def size(self) -> int:
        return 4

    def end_keys(self) -> list[Any]:
        return [self._unit.done_key]

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        rows, unit, generator = storage._rows, self._unit, anchors.generator
        found = self.locate(rows, anchors)
        # An episode's last step has no future, so the step before it stands in.
        shift = (found.after == 0) & (found.before > 0)
        horizon = torch.from_numpy(np.maximum(found.after + shift, 1))
        goal = unit._offsets(horizon, unit.goal_discount, generator).numpy()
        share = torch.rand(len(goal), generator=generator, device=CPU).numpy()
        subgoal = np.minimum((share * goal.astype(np.float32)).astype(np.int64), goal - 1)
        policy_goal = unit._offsets(horizon, unit.policy_goal_discount, generator).numpy()

        is_valid = (found.after + shift > 0)[:, None]
        offsets = np.stack([0 * goal, subgoal, goal, policy_goal], 1) * is_valid
        found = self.locate(rows, anchors, wanted := offsets - shift[:, None])
        steps = read_steps(rows, found.cells, found.generations)
        steps.is_intact[:] &= (wanted[:, 0] >= -found.before) & (wanted.max(1) <= found.after)
        info = {
            "step_offset": offsets,
            "anchor_index": _anchor_index(rows, anchors, 4),
            "validity_mask": is_valid.repeat(4, 1),
        }
        return as_expanded(rows, anchors, steps, info)

"""The goals of `HERReplayBuffer`, each from its row's own episode."""

import contextlib
from typing import Any

import numpy as np
import torch

from trl_shared.layout import tree
from trl_shared.layout.keys import as_key
from trl_shared.replay.units.expansion import Anchors, Expanded, Expansion, unchanged
from trl_shared.rows import indexing
from trl_shared.rows.containers import build
from trl_shared.rows.episodes import read_steps
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.tensors.torch_private import CPU

GOALS = "trl_shared.goals"  # in a sample's info, until the buffer has relabelled its rows


class Goals(Expansion):
    """It holds the buffer's settings, and not the buffer, which it would keep alive."""

    def __init__(self, buffer: Any) -> None:
        self.settings = self.settings_of(buffer)
        self._strategy, self._goal_key, self._achieved_key, *self._end_keys = self.settings

    @staticmethod
    def settings_of(buffer: Any) -> tuple[Any, ...]:
        keys = buffer.goal_key, buffer.achieved_goal_key, buffer.end_key, buffer._terminated_key()
        return str(getattr(buffer.strategy, "value", buffer.strategy)), *keys

    def end_keys(self) -> list[Any]:
        return self._end_keys

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        rows, count = storage._rows, len(anchors.cells)
        node = _node(rows.layout, "achieved_goal_key", self._achieved_key)
        if _node(rows.layout, "goal_key", self._goal_key).is_ragged or node.is_ragged:
            raise TypeError("hindsight needs goals of one shape; leave their keys out of ragged=")
        if self._strategy == "random":
            cells = indexing.any_cells(rows, count, anchors.generator)
            tensors, is_usable = rows.read(cells, node.columns, True)[0], np.ones(count, bool)
        else:
            found = self.locate(rows, anchors, self._offsets(rows, anchors))
            tensors, *_, is_usable = read_steps(
                rows, found.cells[:, 0], found.generations[:, 0], node.columns
            )
            is_usable &= found.before >= 0
        goals = build(node, dict(zip(node.columns, tensors, strict=True)), torch.Size([count]))
        return Expanded(anchors.data, unchanged(anchors) | {GOALS: goals}, is_usable)

    def _offsets(self, rows: Rows, anchors: Anchors) -> Any:
        """The last step of an episode that is still being written is its newest."""
        if self._strategy == "final":
            return np.array([np.iinfo(np.int64).max])
        found = self.locate(rows, anchors)
        first = -found.before if self._strategy == "episode" else 0
        share = torch.rand(len(anchors.cells), generator=anchors.generator, device=CPU).numpy()
        return (first + (share * (found.after - first + 1)).astype(np.int64))[:, None]


def _node(layout: TensorLayout, role: str, key: Any) -> tree.Node:
    try:
        return tree.find(layout.root, as_key(key) or ())
    except KeyError:
        raise KeyError(
            f"{role}={key!r} is not present in storage; store it in every row, or pass another"
        ) from None


def relabel(buffer: Any, data: Any, goals: Any) -> None:
    """As in TorchRL, the first rows of the batch are relabelled, after its transforms."""
    if not (count := int(len(goals) * buffer.her_ratio)):
        return
    some, goals = data[:count], goals[:count]
    with data.unlock_() if data.is_locked else contextlib.nullcontext():
        some.set_(buffer.goal_key, goals)
        if some.get(next_key := buffer._next_key(buffer.goal_key), None) is not None:
            some.set_(next_key, goals)
        some.set_(buffer.reward_key, buffer.reward_fn(some))

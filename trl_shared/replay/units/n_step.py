"""Returns over several steps, computed when a step is drawn."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torchrl.data.replay_buffers import SampleUnit

from trl_shared.layout import tree
from trl_shared.layout.keys import as_key, describe
from trl_shared.replay.units.expansion import Anchors, Expanded, Expansion, unchanged
from trl_shared.ring.sampler_index import SamplerParams
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.rows.episodes import read_steps
from trl_shared.rows.layout import TensorLayout, build
from trl_shared.rows.rows import Rows, spread
from trl_shared.runtime.arguments import real_number, whole_number


class NStep(SampleUnit):
    """Gives each drawn step the keys and values that `MultiStepTransform` would have stored.

    So writers need no transform, and each learner can have its own `n_steps`. A step is drawn only
    once its successors, or the end of its episode, have been written.

    Args:
        reward_keys, done_key, done_keys, mask_key: as in `MultiStepTransform`.

    Example:
        >>> from trl_shared import NStep, SharedReplayBuffer
        >>> rb = SharedReplayBuffer(1000, sample_unit=NStep(2, 0.5), batch_size=1)
        >>> _ = rb.extend({"next": {"state": [1, 2], "reward": [4.0, 2.0], "done": [False] * 2}})
        >>> batch = rb.sample()
        >>> batch["next", "state"], batch["next", "reward"], batch["gamma"]
        (tensor([2]), tensor([5.]), tensor([0.2500]))
    """

    def __init__(
        self,
        n_steps: int,
        gamma: float,
        *,
        reward_keys: Sequence[Any] = ("reward",),
        done_key: Any = "done",
        done_keys: Sequence[Any] = ("done", "terminated", "truncated"),
        mask_key: Any = "mask",
    ) -> None:
        self.n_steps = whole_number("n_steps", n_steps, 1, MAX_SIZE)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.reward_keys, self.done_keys = list(reward_keys), list(done_keys)
        self.done_key, self.mask_key = done_key, mask_key

    def expand(self, index: Any, info: Any, storage: Any) -> NoReturn:
        raise TypeError(
            f"NStep needs a buffer on a SharedStorage, not on a {type(storage).__name__}; pass "
            "storage=SharedStorage(max_size), or use TorchRL's MultiStepTransform"
        )

    def __repr__(self) -> str:
        return f"NStep(n_steps={self.n_steps}, gamma={self.gamma})"


def _next(key: Any) -> tuple[str, ...]:
    return ("next", *(as_key(key) or ()))


class Returns(Expansion):
    def __init__(self, unit: NStep) -> None:
        self._unit = unit

    def end_keys(self) -> list[Any]:
        return [_next(self._unit.done_key)]

    def _params(self, rows: Rows, batch_size: int) -> SamplerParams:
        return SamplerParams(self._unit.n_steps)

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        rows, params = storage._rows, SamplerParams(self._unit.n_steps)
        if rows.known_layout is None:
            return False
        index = self._index_of(rows)
        return index.can_draw(params) or index.list_episodes(params, 0)[2] > 0

    def expand(self, storage: Any, anchors: Anchors) -> Expanded:
        rows, unit, data = storage._rows, self._unit, anchors.data
        layout, steps = rows.layout, np.arange(unit.n_steps)
        found = self.locate(rows, anchors, steps)
        reward_columns = [_reward_column(layout, key) for key in unit.reward_keys]
        rewards = read_steps(rows, found.cells, found.generations, reward_columns)
        moved = _moved_leaves(layout, unit)
        last = read_steps(
            rows, found.cells[:, -1], found.generations[:, -1], [n.column for n in moved]
        )

        later = np.clip(found.after, 0, unit.n_steps - 1)
        weights = torch.from_numpy((steps <= later[:, None]) * unit.gamma**steps)
        after = data.get("next")
        for leaf, tensor in zip(moved, last.tensors, strict=True):
            after.set(leaf.key[1:], build(leaf, {leaf.column: tensor}, data.batch_size))
        for key, reward in zip(unit.reward_keys, rewards.tensors, strict=True):
            dtype = reward.dtype if reward.is_floating_point() else torch.get_default_dtype()
            scale = weights.to(dtype).view(*weights.shape, *[1] * (reward.ndim - 2))
            after.set("original_reward", after.get(key))
            # Past the end, the last reward is repeated, and may be infinite.
            after.set(as_key(key), (reward * scale).masked_fill_(scale == 0, 0).sum(1))

        taken = torch.from_numpy(later + 1)
        nonterminal = torch.from_numpy(later != 0)
        if (mask := data.get(unit.mask_key, None)) is not None:
            nonterminal &= mask.view(-1)
        for name, value in {
            "steps_to_next_obs": taken,
            "gamma": unit.gamma**taken,
            "nonterminal": nonterminal,
        }.items():
            data.set(name, spread(value, data.batch_size))
        is_complete = found.has_ended | (found.after >= unit.n_steps - 1)
        return Expanded(data, unchanged(anchors), is_complete & rewards.is_intact & last.is_intact)


def _reward_column(layout: TensorLayout, key: Any) -> int:
    if (column := layout.column_of(_next(key))) is None or column in layout.schema.texts:
        raise KeyError(f"NStep needs rewards in {describe(_next(key))}; pass other reward_keys")
    return column


def _moved_leaves(layout: TensorLayout, unit: NStep) -> list[tree.Leaf]:
    """Those under "next" that come from the last step. As in TorchRL, the flags do not."""
    kept = [_next(key) for key in (*unit.reward_keys, *unit.done_keys)]
    leaves = (layout.leaves[column] for column in tree.find(layout.root, ("next",)).columns)
    return [leaf for leaf in leaves if not any(leaf.key[: len(key)] == key for key in kept)]

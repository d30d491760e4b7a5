"""Returns over several steps, computed when a step is drawn."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import SampleUnit

from trl_shared.layout import tree
from trl_shared.layout.keys import as_key, describe
from trl_shared.layout.leaves import Leaf
from trl_shared.replay.units.expansion import Anchors, Expanded, Expansion, unchanged
from trl_shared.ring.sampler_index import Integers, SamplerParams
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.rows.containers import build, set_per_row
from trl_shared.rows.episodes import read_steps
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.rows import Rows
from trl_shared.runtime.arguments import real_number, whole_number


class NStep(SampleUnit):
    """Gives each drawn step the keys and values that `MultiStepTransform` would have stored.

    So writers need no transform, and each learner can have its own `n_steps`. A step is drawn only
    once its successors, or the end of its episode, have been written.

    Its rewards cannot be ragged.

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
    needs_successors = True  # or else the newest steps have shorter returns

    def __init__(self, unit: NStep) -> None:
        self._unit, self._steps = unit, np.arange(unit.n_steps)
        self._discounts = unit.gamma ** np.arange(unit.n_steps + 1)
        self._known: tuple[object, tuple[list[Leaf], list[Leaf]]] = None, ([], [])
        self._has_mask = False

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
        found = self.locate(rows, anchors, self._steps)
        rewarded, moved = self._leaves(rows.layout)
        rewards = read_steps(rows, found.cells, found.generations, [n.column for n in rewarded])
        last = read_steps(
            rows, found.cells[:, -1], found.generations[:, -1], [n.column for n in moved]
        )

        shape, later = data.batch_size, np.minimum(found.after, unit.n_steps - 1)
        for leaf, tensor in zip(moved, last.tensors, strict=True):
            value = tensor if type(leaf) is Leaf else build(leaf, {leaf.column: tensor}, shape)
            set_per_row(data, leaf.key, value)
        for leaf, reward in zip(rewarded, rewards.tensors, strict=True):
            set_per_row(data, ("next", "original_reward"), _firsts(reward, unit.n_steps))
            set_per_row(data, leaf.key, self._discounted(reward, later))

        nonterminal = torch.from_numpy(later != 0)
        if self._has_mask:
            nonterminal &= data.get(unit.mask_key).view(-1)
        set_per_row(data, "steps_to_next_obs", torch.from_numpy(later + 1))
        set_per_row(data, "gamma", _in_default_dtype(self._discounts[later + 1]))
        set_per_row(data, "nonterminal", nonterminal)
        is_complete = found.has_ended | (later >= (unit.n_steps - 1) * self.needs_successors)
        return Expanded(data, unchanged(anchors), is_complete & rewards.is_intact & last.is_intact)

    def _leaves(self, layout: TensorLayout) -> tuple[list[Leaf], list[Leaf]]:
        """Those of the rewards, and those that come from the last step."""
        if (known := self._known)[0] is not layout:
            unit = self._unit
            rewards = [layout.leaves[_reward_column(layout, key)] for key in unit.reward_keys]
            known = self._known = layout, (rewards, _moved_leaves(layout, unit))
            self._has_mask = layout.column_of(unit.mask_key) is not None
        return known[1]

    def _discounted(self, rewards: Tensor, later: Integers) -> Tensor:
        """Of each anchor's own reward, and so many `later` ones."""
        is_usual = rewards.dtype is torch.float32
        values = (rewards if is_usual else rewards.double()).numpy()
        steps = values.reshape(len(later), len(self._steps), -1).swapaxes(0, 1).copy()
        # Past the end, the last reward is repeated, and may be infinite.
        steps[self._steps[:, None] > later] = 0
        sums = (
            self._discounts[:-1].dot(steps.reshape(len(steps), -1)).reshape(-1, *values.shape[1:])
        )
        if is_usual:
            return torch.from_numpy(sums.astype(np.float32))
        is_float = rewards.is_floating_point()
        return torch.from_numpy(sums).to(rewards.dtype) if is_float else _in_default_dtype(sums)


def _firsts(rewards: Tensor, step: int) -> Tensor:
    if rewards.dtype is torch.float32:  # NumPy takes a third of the time
        return torch.from_numpy(rewards.numpy()[::step].copy())
    return rewards[::step].contiguous()


def _in_default_dtype(values: Any) -> Tensor:
    if (dtype := torch.get_default_dtype()) is torch.float32:
        return torch.from_numpy(values.astype(np.float32))
    return torch.from_numpy(values).to(dtype)


def _reward_column(layout: TensorLayout, key: Any) -> int:
    if (column := layout.column_of(_next(key))) is None or column in layout.schema.varying:
        raise KeyError(
            f"NStep needs rewards in {describe(_next(key))}; pass other reward_keys, "
            "or leave them out of ragged="
        )
    return column


def _moved_leaves(layout: TensorLayout, unit: NStep) -> list[Leaf]:
    """Those under "next" that come from the last step. As in TorchRL, the flags do not."""
    kept = [_next(key) for key in (*unit.reward_keys, *unit.done_keys)]
    leaves = (layout.leaves[column] for column in tree.find(layout.root, ("next",)).columns)
    return [leaf for leaf in leaves if not any(leaf.key[: len(key)] == key for key in kept)]

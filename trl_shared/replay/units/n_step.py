"""Returns over several steps, computed when a step is drawn."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data.replay_buffers import SampleUnit

from trl_shared._native import core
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
from trl_shared.rows.tensordict_private import set_in_new
from trl_shared.runtime.arguments import real_number, whole_number
from trl_shared.tensors.allocators import new_tensor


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
        self._unit, self._steps, self._gamma = unit, np.arange(unit.n_steps), unit.gamma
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
        rows, data, most = storage._rows, anchors.data, len(self._steps) - 1
        found = self.locate(rows, anchors, self._steps)
        cells, generations = found.cells, found.generations
        rewarded, moved = self._leaves(rows.layout)
        rewards = read_steps(rows, cells, generations, [leaf.column for leaf in rewarded])
        last = read_steps(rows, cells[:, -1], generations[:, -1], [leaf.column for leaf in moved])

        shape, later = data.batch_size, np.minimum(found.after, most)
        put = set_in_new if type(data) is TensorDict and len(shape) == 1 else set_per_row
        for leaf, tensor in zip(moved, last.tensors, strict=True):
            if type(leaf) is Leaf:
                put(data, leaf.key, tensor)
            else:
                set_per_row(data, leaf.key, build(leaf, {leaf.column: tensor}, shape))
        for leaf, reward in zip(rewarded, rewards.tensors, strict=True):
            own, discounted = self._discounted(reward, later)
            put(data, ("next", "original_reward"), own)
            put(data, leaf.key, discounted)

        nonterminal = torch.from_numpy(later.astype(bool))
        if self._has_mask:
            nonterminal &= data.get(self._unit.mask_key).view(-1)
        put(data, "steps_to_next_obs", torch.from_numpy(steps := later + 1))
        put(data, "gamma", _in_default_dtype(self._discounts.take(steps)))
        put(data, "nonterminal", nonterminal)
        is_complete = found.has_ended | (later >= most * self.needs_successors)
        return Expanded(data, unchanged(anchors), is_complete & rewards.is_intact & last.is_intact)

    def _leaves(self, layout: TensorLayout) -> tuple[list[Leaf], list[Leaf]]:
        """Those of the rewards, and those that come from the last step."""
        if (known := self._known)[0] is not layout:
            unit = self._unit
            rewards = [layout.leaves[_reward_column(layout, key)] for key in unit.reward_keys]
            known = self._known = layout, (rewards, _moved_leaves(layout, unit))
            self._has_mask = layout.column_of(unit.mask_key) is not None
        return known[1]

    @torch.compiler.disable
    def _discounted(self, rewards: Tensor, later: Integers) -> tuple[Tensor, Tensor]:
        """Each anchor's own reward, and the discounted sum of that and so many `later` ones."""
        is_usual, shape = rewards.dtype is torch.float32, (len(later), *rewards.shape[1:])
        values = (rewards if is_usual else rewards.double()).contiguous()
        own, sums = new_tensor(shape, values.dtype), new_tensor(shape, values.dtype)
        sizes = len(later), len(self._steps), math.prod(shape[1:])
        inputs = values.data_ptr(), not is_usual, sizes, core.address_of(later), self._gamma
        core.discount(*inputs, own.data_ptr(), sums.data_ptr())
        if is_usual:
            return own, sums
        dtype = rewards.dtype if rewards.is_floating_point() else torch.get_default_dtype()
        return rewards[:: len(self._steps)].contiguous(), sums.to(dtype)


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

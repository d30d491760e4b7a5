"""TorchRL's `PromptGroupSampler`, on an index of the rows by their group's key."""

from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import PromptGroupSampler

from trl_shared.layout.values.indexed import Indexed
from trl_shared.layout.values.text import Texts
from trl_shared.replay.samplers.group_queue import QueuedGroups, Stall
from trl_shared.replay.samplers.key_index import KeyIndex
from trl_shared.replay.samplers.keyed import KeyedChooser, KeyedSampler
from trl_shared.replay.samplers.offers import Offer
from trl_shared.ring import packed
from trl_shared.ring.errors import NoRows, no_rows_to_sample
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.ragged import reduced
from trl_shared.rows.rows import Rows


class SharedPromptGroupSampler(KeyedSampler, PromptGroupSampler):
    """A group that still lacks members, or has lost some, is drawn only if too few are whole."""

    _stall: Stall | None = None

    def _column_in(self, layout: TensorLayout) -> int | None:
        if layout.lanes:
            raise NotImplementedError(
                "PromptGroupSampler only supports single-dimensional storages; flatten each batch"
            )
        return layout.column_of(self.group_key)

    def _missing_key(self) -> KeyError:
        return KeyError(
            f"the rows have no tensor or text under group_key={self.group_key!r}; pass another"
        )

    def _keys_of(self, values: Any) -> Any:
        if not isinstance(values, Indexed):
            data = packed.rows_at(values.data_ptr(), len(values), values[:1].nbytes)
            return data.view(f"V{data.shape[1]}")[:, 0].copy()
        keys: Any = values.flat()
        if values.ndim > 1:
            keys = zip(*[iter(keys)] * values.shape[1:].numel(), strict=True)
        return np.fromiter(keys, object, len(values))

    _shape = PromptGroupSampler._shape

    def _chooser(self, rows: Rows, size: int, generator: Any, waits: bool) -> KeyedChooser:
        if rows.store.is_queue:
            return QueuedGroups(self, rows, size)
        return _Groups(self, rows, generator, size, waits)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stall": None}


class _Groups(KeyedChooser):
    def __init__(self, sampler: Any, rows: Rows, generator: Any, size: int, waits: bool) -> None:
        super().__init__(sampler, rows, generator)
        self._size, self._waits = size, waits

    def are_new(self, offer: Offer, held: Offer) -> Any:
        known = set(held.tags["key"].tolist())
        return np.array([key not in known for key in offer.tags["key"].tolist()])

    def _has(self, index: KeyIndex, count: int) -> bool:
        sizes = index.buckets.sizes
        return any(
            np.count_nonzero(some >= self._size) >= count for some in (sizes[: 64 * count], sizes)
        )

    def _choose(self, index: KeyIndex, count: int, fills: bool) -> tuple[Integers, Integers]:
        sizes, random = index.buckets.sizes, self._random()
        # Where most groups are whole, a few tries save looking at all.
        groups = random.choice(len(sizes), min(len(sizes), 4 * count + 16), replace=False)
        if len(groups := groups[sizes[groups] >= self._size]) < count:
            groups = random.permutation(np.flatnonzero(sizes >= self._size))
        if len(groups) < (count if fills else 1):
            groups = self._short_groups(sizes, count, fills, random)
        groups = groups[:count]

        order = self._orders(index, groups, random)
        for number in np.flatnonzero(sizes[groups] < self._size):
            repeats = random.integers(len(order[number]), size=self._size - len(order[number]))
            order[number] = np.concatenate([order[number], repeats])
        return groups, index.buckets.at(groups[:, None], np.array(order))

    def _short_groups(self, sizes: Integers, count: int, fills: bool, random: Any) -> Integers:
        if not (groups := random.permutation(np.flatnonzero(sizes))).size:
            raise no_rows_to_sample()
        if self._waits:
            raise NoRows(f"Fewer than {count} groups have {self._size} rows.")
        self.sampler._warn_small()
        return np.concatenate([groups, random.choice(groups, max(0, count - len(groups)) * fills)])

    def _orders(self, index: KeyIndex, groups: Integers, random: Any) -> list[Integers]:
        """For each group, the positions of the members that the strategy takes."""
        strategy, sizes = self.sampler.strategy, index.buckets.sizes[groups].tolist()
        counts = [min(size, self._size) for size in sizes]
        if strategy == "random":
            return [random.choice(*pair, replace=False) for pair in zip(sizes, counts, strict=True)]
        if strategy == "recency":
            return [np.arange(size - n, size) for size, n in zip(sizes, counts, strict=True)]
        rewards = np.split(self._rewards(index.buckets.of(groups) % index.cells), np.cumsum(sizes))
        select = _highest if strategy == "reward" else _most_varied
        return list(map(select, rewards, counts))

    def _rewards(self, cells: Integers) -> Any:
        """They are read anew, so a scorer's edits cost the index nothing."""
        rows, key = self.rows, self.sampler.reward_key
        if (column := rows.layout.column_of(key)) is None:
            column = rows.refresh().column_of(key)
        values = None if column is None else rows.read(torch.from_numpy(cells), [column])[0][0]
        if values is None or isinstance(values, Texts):
            raise TypeError(
                f"The {self.sampler.strategy!r} strategy requires reward_key={key!r} to hold a "
                "tensor; store one, or pass another key"
            )
        sums, counts = reduced(values, len(cells), np.add)
        return np.nan_to_num(sums / np.maximum(counts, 1))


def _highest(rewards: Any, count: int) -> Integers:
    return np.argsort(-rewards, kind="stable")[:count]


def _most_varied(rewards: Any, count: int) -> Integers:
    """Those are some of the lowest and the rest of the highest. A tie goes to the higher ones."""
    order = rewards.argsort(kind="stable")
    lowest, highest = order[:count], order[len(order) - count :]
    options = np.where(np.arange(count) < np.arange(count + 1)[:, None], lowest, highest)
    variances = rewards[options].var(1)
    best: Integers = options[np.isclose(variances, variances.max(), 1e-12, 1e-12).argmax()]
    return best

"""TorchRL's `StalenessAwareSampler`, on an index of the rows by their policy's version."""

from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import StalenessAwareSampler

from trl_shared.layout.values.text import Texts
from trl_shared.replay.samplers.key_index import KeyIndex
from trl_shared.replay.samplers.keyed import KeyedChooser, KeyedSampler
from trl_shared.replay.samplers.offers import Offer
from trl_shared.ring.errors import NoRows, no_rows_to_sample
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.backend import TORCH
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.ragged import reduced
from trl_shared.rows.rows import Rows

_ROUNDS = 4  # of drawing again for rows that came twice, before every row's turn is drawn instead


class SharedStalenessAwareSampler(KeyedSampler, StalenessAwareSampler):
    """A row that has several versions, such as one for each token, is as old as its oldest."""

    requires_shared_state = True  # a DataLoader's worker would never see a later version

    def _column_in(self, layout: TensorLayout) -> int | None:
        return layout.column_of(self._version_key)

    def _missing_key(self) -> KeyError:
        return KeyError(
            f"Could not find key {self._version_key!r} in the replay buffer storage; write each "
            "row's policy version under it, as the PolicyVersion transform does"
        )

    def _keys_of(self, values: Any) -> Any:
        if isinstance(values, Texts):
            try:
                values = torch.from_numpy(values.objects(TORCH.values.decode).astype(float))
            except (TypeError, ValueError):
                raise TypeError(
                    f"the versions under {self._version_key!r} must be numbers; with the "
                    "PolicyVersion transform, pass version_type='int'"
                ) from None
        return np.fmax(reduced(values, len(values), np.minimum)[0], -np.inf)  # NaN equals nothing

    def _chooser(self, rows: Rows, size: int, generator: Any, waits: bool) -> KeyedChooser:
        return _Fresh(self, rows, generator, waits)

    _empty = StalenessAwareSampler._empty
    state_dict = StalenessAwareSampler.state_dict
    load_state_dict = StalenessAwareSampler.load_state_dict


class _Fresh(KeyedChooser):
    def __init__(self, sampler: Any, rows: Rows, generator: Any, waits: bool) -> None:
        super().__init__(sampler, rows, generator)
        self._waits = waits
        self._version, self._most = float(sampler.consumer_version), float(sampler.max_staleness)

    def _are_fresh(self, versions: Any) -> Any:
        return versions >= (self._version - self._most if self._most >= 0 else -np.inf)

    def _fresh(self, index: KeyIndex) -> Integers:
        return np.flatnonzero((index.buckets.sizes > 0) & self._are_fresh(index.keys))

    def _has(self, index: KeyIndex, count: int) -> bool:
        """A few fresh rows among stale ones would each be drawn many times."""
        sizes = index.buckets.sizes
        return bool(sizes[self._fresh(index)].sum() >= max(1, min(count, sizes.sum())))

    def _weights(self, versions: Any) -> Any:
        staleness = torch.from_numpy((self._version - versions).astype(np.float32))
        # A writer may have the next weights before this learner has counted them.
        for given in (staleness, staleness.clamp(min=0)):
            weights = self.sampler._weight_fn(given).double().numpy()
            if weights.min() >= 0 and 0 < weights.max() < np.inf:
                return weights
        raise ValueError(
            "staleness_weight_fn must give finite weights that are not negative, and not all 0"
        )

    def _choose(self, index: KeyIndex, count: int, fills: bool) -> tuple[Integers, Integers]:
        if not (fresh := self._fresh(index)).size:
            raise self._too_stale(int(index.buckets.sizes.sum()))
        if self._waits and fills and not self._has(index, count):
            raise NoRows(f"Fewer than {count} rows are fresh.")
        buckets, random = index.buckets, self._random()
        weights, sizes = self._weights(index.keys[fresh]), buckets.sizes[fresh]
        masses, available = (weights * sizes).cumsum(), int(sizes @ (weights > 0))

        def draw() -> Integers:
            chosen = masses.searchsorted(random.random(count) * masses[-1], "right")
            return buckets.at(fresh[chosen], random.integers(sizes[chosen]))

        # As in TorchRL, no row comes twice unless there are too few. Dropping the repeats of
        # independent draws gives the distribution of `torch.multinomial`.
        places = draw()
        if count <= available or not fills:
            places = _distinct(places)
            for _ in range(_ROUNDS):
                if len(places) < count:
                    places = _distinct(np.concatenate([places, draw()]))
            if len(places) < count:
                rest, rates = buckets.of(fresh[weights > 0]), weights[weights > 0]
                turns = random.exponential(size=available) / rates.repeat(sizes[weights > 0])
                places = _distinct(np.concatenate([places, rest[turns.argsort()]]))
        return index.owners[places[:count] % index.cells], places[:count, None]

    def _too_stale(self, count: int) -> RuntimeError:
        if not count:
            return no_rows_to_sample()
        return NoRows(
            f"All {count} entries in the buffer exceed max_staleness={self._most:g} "
            f"(consumer_version={self._version:g}). To wait for fresh ones, use sample(wait=True)."
        )

    def still_fit(self, offer: Offer, tensors: list[Any]) -> Any:
        return super().still_fit(offer, tensors) & self._are_fresh(offer.tags["key"])

    def info(self, offer: Offer) -> dict[Any, Any]:
        staleness = (self._version - offer.tags["key"]).astype(np.float32)
        return {"staleness": torch.from_numpy(staleness)}


def _distinct(places: Integers) -> Integers:
    return places[np.sort(np.unique(places, return_index=True)[1])]

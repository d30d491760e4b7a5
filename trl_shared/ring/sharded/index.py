"""Draws from several shards as from one ring: asks each for its mass, then for its share."""

import numpy as np

from trl_shared.ring import admission, packed
from trl_shared.ring.sampler_index import (
    UNCOUNTED,
    DrawOptions,
    EpisodeColumns,
    IndexStats,
    Output,
    PackedOutput,
    SamplerIndex,
    SamplerParams,
)
from trl_shared.ring.sharded.shards import Shards

_EMPTY = IndexStats(0, np.inf, 1, 0)


class ShardedIndex(SamplerIndex):
    store: Shards

    def __init__(self, store: Shards, prioritized: bool, episodes: EpisodeColumns | None) -> None:
        self.store = store
        self._indexes = [shard.new_index(prioritized, episodes) for shard in store.rings]

    def _stats(self, params: SamplerParams, count: int) -> list[IndexStats]:
        store, self.last_params = self.store, params

        def ask(number: int) -> IndexStats:
            if store.rings[number].schema is None:
                return _EMPTY
            store.checked(number)
            return self._indexes[number].stats(params, count)

        found = store.each(ask)
        # So that a new row gets the largest priority of all, wherever it is written.
        maxima = {stats.maximum for stats in found if stats is not _EMPTY}
        if len(maxima) > 1 and not (params.lowers_maximum or store.readonly):
            store.running_maximum(max(maxima))
        return found

    def stats(self, params: SamplerParams, count: int) -> IndexStats:
        masses, min_weight, maxima, allowed = zip(*self._stats(params, count), strict=True)
        return IndexStats(sum(masses), min(min_weight), max(maxima), max(allowed))

    def draw(
        self,
        params: SamplerParams,
        count: int,
        seed: int,
        output: Output,
        options: DrawOptions = UNCOUNTED,
    ) -> int:
        store, random = self.store, np.random.default_rng(seed)
        is_limited = options.takes and store.limit is not None and not store.is_unlimited
        found = self._stats(params, count * params.length * is_limited)
        masses = np.array([s.mass * (bool(s.allowed) or not is_limited) for s in found], float)
        if not masses.any():
            if is_limited and not any(stats.allowed for stats in found):
                raise admission.not_yet(store, count * params.length)
            return 0
        # Under a limit one shard gives the whole batch: if a second refused, rows would be lost.
        chosen = random.choice(len(masses), 1 if is_limited else count, p=masses / masses.sum())
        chosen = np.broadcast_to(chosen, count)
        seeds = random.integers(1 << 62, size=len(masses)).tolist()
        options = options._replace(min_weight=min(stats.min_weight for stats in found))

        schema = store.require_schema()
        widths = output.widths(schema, params.length)
        shares = {n: np.flatnonzero(chosen == n) for n in np.unique(chosen).tolist()}

        def fetch(number: int) -> tuple[int, PackedOutput]:
            size, own = shares[number].size, options._replace(calls=int(number == chosen[0]))
            part = PackedOutput(output.weight_bytes, output.has_lengths, output.blobs)
            part.reserve([size * width for width in widths])
            drawn = self._indexes[number].draw(params, size, seeds[number], part, own)
            cells = packed.integers_at(part.allocate()[len(schema.columns)], drawn * params.length)
            cells += store.offsets[number] * schema.lane_count
            return drawn, part

        total, fetched = 0, store.each(fetch, shares)
        for positions, (drawn, part) in zip(shares.values(), fetched, strict=True):
            if not drawn:  # emptied since it gave its mass
                return 0
            total += drawn
            for target, source, width in zip(
                output.allocate(), part.allocate(), widths, strict=True
            ):
                if width:
                    rows = packed.rows_at(source, drawn, width)
                    packed.rows_at(target, count, width)[positions[:drawn]] = rows
        return total

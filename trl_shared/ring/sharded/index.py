"""Draws from several shards as from one ring: asks each for its mass, then for its share."""

import numpy as np

from trl_shared.ring import admission, packed
from trl_shared.ring.sampler_index import (
    ANSWER_WORDS,
    LISTED_WORDS,
    NO_COLUMN,
    UNCOUNTED,
    DrawOptions,
    EpisodeColumns,
    IndexStats,
    Integers,
    Output,
    PackedOutput,
    SamplerIndex,
    SamplerParams,
    answer_words,
)
from trl_shared.ring.sharded.shards import Shards

_EMPTY = IndexStats(0, np.inf, 1, 0)


class ShardedIndex(SamplerIndex):
    store: Shards

    def __init__(self, store: Shards, prioritized: bool, episodes: EpisodeColumns | None) -> None:
        self.store = store
        self._prioritized, self._episodes = prioritized, episodes
        self._indexes: dict[int, tuple[EpisodeColumns | None, SamplerIndex]] = {}

    def _index(self, number: int) -> SamplerIndex:
        """A shard numbers its columns in its own way, and may gain those that mark episodes."""
        store, episodes = self.store, self._episodes
        if episodes:
            schema = store.require_schema()
            places = store.conversion(number, len(schema.columns)).places

            def own(column: int) -> int:
                column = schema.widened.get(column, column)  # by any shard, since this was made
                place = None if column == NO_COLUMN else places[column]
                return NO_COLUMN if place is None else place

            ends = tuple(end for end in map(own, episodes.ends) if end != NO_COLUMN)
            episodes = EpisodeColumns._make([*map(own, episodes[:4]), ends])
        if number not in self._indexes or self._indexes[number][0] != episodes:
            index = store.rings[number].new_index(self._prioritized, episodes)
            self._indexes[number] = episodes, index
        return self._indexes[number][1]

    def _stats(self, params: SamplerParams, count: int) -> list[IndexStats]:
        store, self.last_params = self.store, params

        def ask(number: int) -> IndexStats:
            if store.rings[number].schema is None:
                return _EMPTY
            return self._index(number).stats(params, count)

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

        schema, widths = output.schema, output.widths(params.length)
        shares = {n: np.flatnonzero(chosen == n) for n in np.unique(chosen).tolist()}

        def fetch(number: int) -> tuple[int, list[packed.Bytes], PackedOutput]:
            size, own = shares[number].size, options._replace(calls=int(number == chosen[0]))
            convert = store.conversion(number, len(schema.columns))
            part = PackedOutput(
                convert.source, output.weight_bytes, output.has_lengths, output.blobs
            )
            part.reserve([size * width for width in part.widths(params.length)])
            drawn = self._index(number).draw(params, size, seeds[number], part, own)
            places = zip(part.allocate(), part.widths(params.length), strict=True)
            *columns, cells, generations, weights, lengths = (
                packed.rows_at(address, drawn, width) for address, width in places
            )
            cells.view(np.int64)[:] += store.offsets[number] * schema.lane_count
            columns = convert(columns, drawn * params.length, schema.lane_count)
            return drawn, [*columns, cells, generations, weights, lengths], part

        total, fetched = 0, store.each(fetch, shares)
        for positions, (drawn, pieces, _) in zip(shares.values(), fetched, strict=True):
            if not drawn:  # emptied since it gave its mass
                return 0
            total += drawn
            for target, rows, width in zip(output.allocate(), pieces, widths, strict=True):
                if width:
                    packed.rows_at(target, count, width)[positions[:drawn]] = rows.reshape(
                        -1, width
                    )
        return total

    def answer(self, params: SamplerParams, questions: Integers) -> Integers:
        store, lanes = self.store, self.store.require_schema().lane_count
        answers = np.empty((len(questions), answer_words(questions)), np.int64)
        split = {number: rest for number, *rest in store.split(questions[:, 0], lanes)}

        def ask(number: int) -> None:
            positions, own = split[number][0], questions[split[number][0]]
            own[:, 0] = split[number][1]
            found = self._index(number).answer(params, own)
            found[:, ANSWER_WORDS::2] += store.offsets[number] * lanes
            answers[positions] = found

        store.each(ask, split)
        return answers

    def list_episodes(self, params: SamplerParams, most: int) -> tuple[Integers, int, int]:
        store, lanes = self.store, self.store.require_schema().lane_count

        def ask(number: int) -> tuple[Integers, int, int]:
            if store.rings[number].schema is None:
                return np.empty((0, LISTED_WORDS), np.int64), 0, 0
            listed, count, ended = self._index(number).list_episodes(params, most)
            listed[:, (0, 2)] += store.offsets[number] * lanes
            return listed, count, ended

        listed, counts, ended = zip(*store.each(ask), strict=True)
        return np.concatenate(listed)[:most], sum(counts), sum(ended)

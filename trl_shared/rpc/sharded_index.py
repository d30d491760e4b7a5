"""Draws from several shards as from one ring: asks each for its mass, then for its share."""

from typing import TYPE_CHECKING

import numpy as np

from trl_shared.ring import draws, gate, packed
from trl_shared.ring.draws import FREE, AnyIndex, Marks, Outputs, Rule, Survey, Terms

if TYPE_CHECKING:
    from trl_shared.rpc.shards import ShardedRing

_EMPTY = Survey(0, np.inf, 1, 0)


class ShardedIndex(AnyIndex):
    ring: "ShardedRing"

    def __init__(self, ring: "ShardedRing", prioritized: bool, marks: Marks | None) -> None:
        self.ring = ring
        self._indexes = [shard.new_index(prioritized, marks) for shard in ring.shards]

    def _surveys(self, rule: Rule, count: int) -> list[Survey]:
        ring, self.last_rule = self.ring, rule

        def survey(number: int) -> Survey:
            if ring.shards[number].schema is None:
                return _EMPTY
            ring.checked(number)
            return self._indexes[number].survey(rule, count)

        surveys = ring.each(survey)
        # So that a new row gets the largest priority of all, wherever it is written.
        maxima = {survey.maximum for survey in surveys if survey is not _EMPTY}
        if len(maxima) > 1 and not (rule.lowers_maximum or ring.readonly):
            ring.running_maximum(max(maxima))
        return surveys

    def survey(self, rule: Rule, count: int) -> Survey:
        masses, lightest, maxima, allowed = zip(*self._surveys(rule, count), strict=True)
        return Survey(sum(masses), min(lightest), max(maxima), max(allowed))

    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs, terms: Terms = FREE) -> int:
        ring, random = self.ring, np.random.default_rng(seed)
        is_limited = terms.takes and ring.limit is not None and not ring.is_unlimited
        surveys = self._surveys(rule, count * rule.length * is_limited)
        masses = np.array([s.mass * (bool(s.allowed) or not is_limited) for s in surveys], float)
        if not masses.any():
            if is_limited and not any(survey.allowed for survey in surveys):
                raise gate.not_yet(ring, count * rule.length)
            return 0
        # Under a limit one shard gives the whole batch: if a second refused, rows would be lost.
        chosen = random.choice(len(masses), 1 if is_limited else count, p=masses / masses.sum())
        chosen = np.broadcast_to(chosen, count)
        seeds = random.integers(1 << 62, size=len(masses)).tolist()
        terms = terms._replace(lightest=min(survey.lightest for survey in surveys))

        schema, output = ring.require_schema(), draws.kind_of(outputs)
        widths = draws.bytes_per_slice(schema, rule.length, *output)
        shares = {n: np.flatnonzero(chosen == n) for n in np.unique(chosen).tolist()}

        def fetch(number: int) -> tuple[int, list[packed.Bytes]]:
            size, own = shares[number].size, terms._replace(calls=int(number == chosen[0]))
            parts = [np.empty((size, width), np.uint8) for width in widths]
            into = draws.as_outputs([part.ctypes.data for part in parts], *output)
            drawn = self._indexes[number].draw(rule, size, seeds[number], into, own)
            packed.integers_at(into[1], drawn * rule.length)[:] += (
                ring.offsets[number] * schema.lane_count
            )
            return drawn, parts

        total, fetched = 0, ring.each(fetch, shares)
        for positions, (drawn, parts) in zip(shares.values(), fetched, strict=True):
            if not drawn:  # emptied since its survey
                return 0
            total += drawn
            for address, width, part in zip(
                draws.addresses_in(outputs), widths, parts, strict=True
            ):
                if width:
                    packed.rows_at(address, count, width)[positions[:drawn]] = part[:drawn]
        return total

"""A sampler's index that the server keeps, so that a draw is one request."""

import functools
import json
from typing import TYPE_CHECKING, Any

from trl_shared.ring import blobs, draws, gate, packed
from trl_shared.ring.draws import FREE, Marks, Outputs, PackedIndex, Rule, Survey, Terms
from trl_shared.rpc import tails

if TYPE_CHECKING:
    from trl_shared.rpc.remote_ring import RemoteRing


@functools.lru_cache(maxsize=16)
def _order(*settings: Any) -> str:
    """What stays the same from draw to draw, as text that neither side need work through again."""
    return json.dumps(settings)


class RemoteIndex(PackedIndex):
    ring: "RemoteRing"

    def __init__(self, ring: "RemoteRing", prioritized: bool, marks: Marks | None) -> None:
        self.ring = ring
        self._kind = prioritized, marks

    def survey(self, rule: Rule, count: int) -> Survey:
        session, self.last_rule = self.ring.session, rule
        asked = 0 if self.ring.samples_freely else count
        survey = Survey(*session.call("survey", session.who, self._kind, rule, asked)[0])
        return survey if asked == count else survey._replace(allowed=self.ring.allowance(count))

    def fetch(
        self, rule: Rule, count: int, seed: int, output: tuple[int, bool], terms: Terms
    ) -> tuple[int, packed.Bytes]:
        ring, self.last_rule = self.ring, rule
        if terms.takes and ring.samples_freely:
            if not ring.allowance(count * rule.length):
                raise gate.not_yet(ring, count * rule.length)
            drawn, batch = self.fetch(rule, count, seed, output, terms._replace(takes=False))
            ring.count_sample(drawn * rule.length)
            return drawn, batch
        is_queue = terms.takes and ring.is_queue
        if is_queue:
            ring.check_writable()
        order = _order(self._kind, rule, terms, count, output)
        arguments = ring.session.who, order, seed
        _, drawn, data, *_ = ring.session.ask("draw", arguments, None, once=bool(is_queue))
        # Whatever the server says, outputs hold no more than `count`.
        return min(drawn, count), packed.given(data)

    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs, terms: Terms = FREE) -> int:
        drawn, data = self.fetch(rule, count, seed, output := draws.kind_of(outputs), terms)
        widths = draws.bytes_per_slice(schema := self.ring.require_schema(), rule.length, *output)
        cells = blobs.extents_in(schema, outputs[0], drawn * rule.length, schema.lane_count)
        tails.unpack(data, draws.addresses_in(outputs), [width * drawn for width in widths], cells)
        return drawn

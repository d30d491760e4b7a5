"""A sampler's index that the server keeps, so that a draw is one request."""

from typing import TYPE_CHECKING

from trl_shared.ring import draws, packed
from trl_shared.ring.draws import FREE, AnyIndex, Marks, Outputs, Rule, Survey, Terms

if TYPE_CHECKING:
    from trl_shared.rpc.remote_ring import RemoteRing


class RemoteIndex(AnyIndex):
    ring: "RemoteRing"

    def __init__(self, ring: "RemoteRing", prioritized: bool, marks: Marks | None) -> None:
        self.ring = ring
        self._kind = prioritized, marks

    def survey(self, rule: Rule, count: int) -> Survey:
        session, self.last_rule = self.ring.session, rule
        return Survey(*session.call("survey", session.who, self._kind, rule, count)[0])

    def draw(self, rule: Rule, count: int, seed: int, outputs: Outputs, terms: Terms = FREE) -> int:
        ring, self.last_rule = self.ring, rule
        if ring.readonly and terms.takes and (limit := ring.limit) and limit.queue_size:
            ring.check_writable()
        session, output = ring.session, draws.kind_of(outputs)
        arguments = session.who, self._kind, rule, terms, count, seed, *output
        _, drawn, data = session.ask("draw", arguments, None)
        if drawn and data is not None:
            widths = draws.bytes_per_slice(ring.require_schema(), rule.length, *output)
            # No more than `count`, whatever the server says: that is all the outputs hold.
            parts = [width * min(drawn, count) for width in widths]
            packed.unpack(data, draws.addresses_in(outputs), parts)
        return int(drawn)

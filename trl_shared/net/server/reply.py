"""The payload of a reply that carries rows. They are read straight into it, values and all."""

import errno

from trl_shared._native import core
from trl_shared.net import payloads
from trl_shared.net.frames import MAX_PAYLOAD, check_size
from trl_shared.ring import packed
from trl_shared.ring.blobs import EncodedBlobs, coded_among
from trl_shared.ring.packed import Bytes
from trl_shared.ring.schema import EXTENT_BYTES, Schema

# G9: a read gives up at so many bytes of values. Rows that are read again count twice.
_MOST_READ = 2 * MAX_PAYLOAD


class RowsReply(EncodedBlobs):
    """For `count` encoded rows or their parts. `sizes` has those of the columns' pieces first.

    `usual` is the `value_bytes` of an earlier reply, as text and ragged arrays have no known size.
    """

    def __init__(
        self, schema: Schema, sizes: list[int], count: int, parts: int, usual: float = 0
    ) -> None:
        self._schema, self._sizes, self._count, self._parts = schema, sizes, count, parts
        check_size(head := packed.packed_size(sizes))
        # Pages that no value reaches cost nothing.
        most = sum(count * schema.columns[c].width // parts for c in schema.coded if sizes[c])
        most = max(most, int(1.25 * usual * count))
        self._data = packed.reused(min(head + most, MAX_PAYLOAD))
        self._head, self._room = head, self._data.size - head
        self._start = core.address_of(self._data) + head if schema.coded else 0
        self._pile = (
            core.new_pile(self._start, self._room, False, _MOST_READ) if schema.coded else None
        )
        places = core.pack(self._data[:head], [0] * len(sizes), sizes, False)
        self.addresses = [place if size else 0 for place, size in zip(places, sizes, strict=True)]

    def __enter__(self) -> None:
        """Within this, a read that gives up on too many values says why."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno == errno.EMSGSIZE:
            check_size(self._head + core.pile_size(self._pile))

    def new_pile(self, native: core.Core) -> object:
        return self._pile

    @property
    def value_bytes(self) -> float:
        """For each row."""
        return core.pile_size(self._pile) / max(1, self._count) if self._pile else 0

    def payload(self) -> Bytes:
        if self._pile is None:
            return self._data
        if (size := core.pile_size(self._pile)) > self._room:
            return self.first(self._count)
        for column in coded_among(self._schema, self.addresses):
            count = self._sizes[column] // EXTENT_BYTES
            core.rebase(self.addresses[column], count, self._start, 0, size)
        return self._data[: self._head + size]

    def first(self, count: int) -> Bytes:
        """A payload of fewer rows."""
        sizes = [size * count // max(1, self._count) for size in self._sizes]
        return payloads.pack(self._schema, self.addresses, sizes, count, self._parts)

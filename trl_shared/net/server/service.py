"""Carries out clients' requests on one ring. It builds no tensors, and never waits.

Each size is worked out from the ring's own schema and checked against the payload, so a request
reaches no memory but that.
"""

import functools
import json
import math
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.net import payloads
from trl_shared.net.frames import MAX_PAYLOAD, check_size, key_of
from trl_shared.net.server.disk_sync import DiskSync
from trl_shared.net.server.index_pool import IndexPool
from trl_shared.net.server.pending import Deferred, PendingRequests
from trl_shared.net.server.reply import RowsReply
from trl_shared.ring import admission, packed
from trl_shared.ring.blobs import NO_BLOBS, EncodedBlobs
from trl_shared.ring.errors import NoRoom, ReceiptExpired, ShutDown
from trl_shared.ring.limits import UNBOUNDED, Limit
from trl_shared.ring.local.index import LocalIndex
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.packed import Bytes
from trl_shared.ring.sampler_index import (
    COUNTED,
    LISTED_WORDS,
    MAX_ALPHA,
    QUESTION_WORDS,
    UNIFORM,
    DrawOptions,
    EpisodeColumns,
    PackedOutput,
    SamplerParams,
)
from trl_shared.ring.schema import MAX_PRIORITY, PRIORITY_BYTES, WORD, Schema
from trl_shared.ring.streams import GivenStream
from trl_shared.runtime.arguments import real_number, whole_number

Native = tuple[bytes, core.Core, int, int, int]
_Reply = tuple[Any, Bytes | None]
_LAST_SEQUENCE = (1 << core.SEQUENCE_BITS) - 1


def server_info(ring: LocalRing, defaults: dict[str, Any]) -> dict[str, Any]:
    folder = os.stat(ring.segment.path)
    return {
        "id": ring.id,
        "parent": str(ring.segment.path.parent),
        "folder": ring.segment.path.name,
        "inode": [folder.st_dev, folder.st_ino],
        "kept": ring.segment.is_persistent,
        "name": ring.name,
        "kind": ring.kind,
        "readonly": ring.readonly,
        "settings": asdict(ring.settings),
        "defaults": defaults,
    }


class Service:
    def __init__(self, ring: LocalRing, defaults: dict[str, Any]) -> None:
        self.ring = ring
        self.key = key_of(ring.id)  # stays the same when a named buffer is served anew
        self.has_ended = False  # whether it was shut down when its server closed
        self.pending = PendingRequests(ring)
        self._defaults = defaults
        self._native = ring.native  # which the ring drops when another thread closes it
        self._disk_sync = DiskSync(ring)
        self._writers = 0  # at least so many have enrolled
        self._value_bytes = 0.0  # of a row in the last sample
        self._indexes = IndexPool(ring)
        self._orders = functools.lru_cache(maxsize=64)(self._parse_order)

    def server_info(self) -> dict[str, Any]:
        return server_info(self.ring, self._defaults)

    def as_native(self) -> Native | None:
        """What the extension needs to answer for it, if its rows are simple enough."""
        ring, schema, limit = self.ring, self.ring.known_schema, self.ring.known_limit
        if not (schema and limit) or schema.widened or limit.ranking:
            return None
        served = self.key, self._native, len(schema.columns)
        if limit.queue_size and not ring.readonly:
            return *served, 0, limit.uses
        if not ring.is_unlimited:
            return None
        may_evict = schema.coded and ring.settings.heap_size  # which only Python does
        return *served, 0 if ring.readonly or may_evict else ring.piece_rows, 0

    def run(self, request: str, arguments: Sequence[Any], payload: Bytes | None) -> _Reply:
        handler: Callable[..., _Reply] | None = getattr(self, f"_on_{request}", None)
        if handler is None:
            raise ValueError(f"there is no request {request!r}")
        return handler(packed.given(payload), *arguments)

    # The limit, the schema and counts

    def _on_describe(self, _: Bytes) -> _Reply:
        self.ring.refresh()
        schema, limit = self.ring.schema, self.ring.limit
        return [schema and schema.to_record(), limit and asdict(limit)], None

    def _on_limit(self, payload: Bytes, record: dict[str, Any]) -> _Reply:
        self.ring.offer_limit(Limit.checked(self.ring.settings, **record))
        return self._on_describe(payload)

    def _on_define(self, payload: Bytes, record: dict[str, Any], first_rows: int) -> _Reply:
        self.ring.define(Schema.from_record(record, self.ring.settings), _count(first_rows))
        return self._on_describe(payload)

    def _on_grow(self, payload: Bytes, record: dict[str, Any], spare: int) -> _Reply:
        self.ring.grow(Schema.from_record(record, self.ring.settings), _count(spare))
        return self._on_describe(payload)

    def _on_count(self, _: Bytes, counter: int, amount: int) -> _Reply:
        return self.ring.count(counter, _count(amount, -UNBOUNDED)), None

    def _on_memory(self, _: Bytes) -> _Reply:
        return self.ring.memory(), None

    def _on_prove(self, _: Bytes) -> _Reply:
        """Makes a change that only those who map this very memory can see."""
        step = 1 + secrets.randbelow(1 << 20)
        after = self.ring.count(core.STREAMS, step)
        return [after - step, after], None

    # Writes

    def _on_enrol(self, _: Bytes) -> _Reply:
        return self.ring.new_writer(), None

    def _on_append(
        self, payload: Bytes, batches: list[list[int]], tickets: list[Any], *receipt: int
    ) -> _Reply:
        """`tickets` gets each batch's first, or in a ranked ring its slots. It is the request's
        own, so a retry goes on.

        A `receipt` is the writer, and the first batch's sequence number.
        """
        ring, start, blobs = self.ring, 0, EncodedBlobs()
        for number, batch in enumerate(map(payloads.Batch._make, batches)):
            schema = ring.schema_for(batch.columns)
            rows = _count(batch.rows, 1, payloads.most_rows(schema))
            parts = payloads.of_append(schema, batch)
            data = payload[start : (start := start + packed.packed_size(parts))]
            if number < len(tickets):
                continue
            *sources, streams, priorities, tail = packed.pieces(data, parts)
            if batch.has_priorities:
                _check_priorities(priorities, rows * schema.lane_count)
            if schema.coded:
                values = packed.rows_at(tail, 1, batch.blob_bytes)[0]
                sources = payloads.received(schema, sources, rows, values, blobs)
            restored = streams * (batch.stream == payloads.RESTORED)
            writer, given = GivenStream(batch.stream), priorities * bool(batch.has_priorities)
            own = receipt and self._receipt(receipt[0], receipt[1] + number)
            slots = np.empty(rows, np.int64) if ring.is_ranked else None
            place = 0 if slots is None else slots.ctypes.data
            try:
                first = ring.append(
                    sources, rows, place, 0, batch.at, writer, given, blobs, restored, own
                )
                tickets.append(first if slots is None else slots.tolist())
            except TimeoutError as error:
                raise self._deferred(tickets, error, ("append", rows)) from None
            except ReceiptExpired:
                if not tickets:
                    raise
                break  # the client must hear of those, and then sends the rest again
        return tickets, None

    def _on_append_one(self, payload: Bytes, *arguments: int) -> _Reply:
        """Its values are the rest of the payload."""
        *fields, writer, sequence = arguments
        batch = payloads.Batch._make([*fields, 0])
        head = packed.packed_size(payloads.of_append(self.ring.schema_for(batch.columns), batch))
        fields.append(max(0, payload.size - head))
        return self._on_append(payload, [fields], [], *((writer, sequence) if writer else ()))

    def _receipt(self, writer: int, sequence: int) -> tuple[int, int]:
        if not 0 < writer <= self._writers:
            self._writers = self.ring.count(core.REMOTE_WRITERS)
        return _count(writer, 1, self._writers), _count(sequence, 1, _LAST_SEQUENCE)

    def _on_edit(
        self, payload: Bytes, version: int, columns: list[int], rows: int, since: int | None
    ) -> _Reply:
        schema = self.ring.schema_for(version)
        rows = _count(rows, 1, schema.piece_rows(_columns(schema, columns)))
        size = packed.packed_size(parts := payloads.of_rows(schema, columns, rows))
        *addresses, tickets = packed.pieces(payload[:size], parts)
        sources, blobs = _placed(schema, columns, addresses)[:-1], EncodedBlobs()
        sources = payloads.received(schema, sources, rows, payload[size:], blobs)
        if (np.diff(packed.integers_at(tickets, rows), prepend=-1) <= 0).any():
            raise ValueError("an edit's tickets must ascend")
        try:
            return self.ring.edit(sources, rows, tickets, since, 0, blobs), None
        except TimeoutError as error:
            raise self._deferred([], error, object()) from None

    def _deferred(self, done: list[int], error: TimeoutError, need: Any) -> Deferred:
        cause = None if isinstance(error, NoRoom) else str(error)
        return Deferred([done, cause], (True, self.ring.state().taken + 1), need)

    def _on_restart(self, _: Bytes, written: int | None, *counts: int) -> _Reply:
        ticket, inserted, taken = map(_count, counts)
        written = written and _count(written)
        self.ring.restart(ticket=ticket, written=written, inserted=inserted, taken=taken)
        return None, None

    def _on_reserve(self, _: Bytes, size: int) -> _Reply:
        self.ring.reserve_values(_count(size))
        return None, None

    def _on_persist(self, _: Bytes, since: int | None) -> _Reply:
        if (since := self._disk_sync.poll(since)) is None:
            return None, None
        raise Deferred(since, (True, UNBOUNDED), object())

    def _on_shutdown(self, _: Bytes) -> _Reply:
        self.ring.shutdown()
        return None, None

    # Reads

    def _on_read(
        self, payload: Bytes, version: int, columns: list[int], count: int, parts: int
    ) -> _Reply:
        schema = self.ring.schema_for(version)
        if parts not in (1, schema.lane_count):
            raise ValueError("a row is read whole or by lane")
        _columns(schema, columns, with_streams=parts == 1)
        (indices,) = packed.pieces(payload, [WORD * _count(count)])
        wanted = _placed(schema, columns, [True] * len(columns))
        reply = RowsReply(
            schema.encoded, payloads.by_column(schema, wanted, count, parts), count, parts
        )
        *targets, streams, generations = reply.addresses
        with reply:
            self.ring.read(indices, count, targets, generations, parts, reply, streams)
        return None, reply.payload()

    def _index(self, who: str, kind: Any, params: list[Any]) -> tuple[LocalIndex, SamplerParams]:
        self.ring.refresh()  # late columns may mark its episodes
        checked = self._params(params)
        return self._indexes.get(who, *_kind(kind), checked), checked

    def _on_survey(self, _: Bytes, who: str, kind: Any, params: list[Any], count: int) -> _Reply:
        index, checked = self._index(who, kind, params)
        return index.stats(checked, _count(count)), None

    def _on_locate(
        self, payload: Bytes, who: str, kind: Any, params: list[Any], count: int, words: int
    ) -> _Reply:
        (address,) = packed.pieces(payload, [WORD * _count(count) * _count(words, QUESTION_WORDS)])
        check_size(2 * payload.size)
        index, checked = self._index(who, kind, params)
        answers = index.answer(
            checked, packed.integers_at(address, count * words).reshape(-1, words)
        )
        return None, packed.pack([answers.ctypes.data], [answers.nbytes])

    def _on_episodes(self, _: Bytes, who: str, kind: Any, params: list[Any], most: int) -> _Reply:
        check_size(WORD * LISTED_WORDS * _count(most))
        index, checked = self._index(who, kind, params)
        listed, *counts = index.list_episodes(checked, most)
        return counts, packed.pack([listed.ctypes.data], [listed.nbytes])

    def _on_draw(self, _: Bytes, who: str, order: str, seed: int) -> _Reply:
        kind, params, options, count, form, sizes = self._orders(order)
        reply = RowsReply(
            form[0], sizes, count * params.length, form[0].lane_count, self._value_bytes
        )
        output = PackedOutput(form[0], form[1], form[2], reply, reply.addresses)
        index = self._indexes.get(who, kind[0], kind[1], params)
        with reply:
            drawn = index.draw(params, count, seed, output, options)
        self._value_bytes = reply.value_bytes
        # Beyond those drawn, nothing was written.
        return drawn, reply.payload() if drawn == count else reply.first(drawn * params.length)

    def _on_uniform(self, payload: Bytes, version: int, count: int, seed: int) -> _Reply:
        return self._on_draw(payload, "", _uniform_order(version, count), seed)

    def _parse_order(self, order: str) -> tuple[Any, ...]:
        kind, settings, options, count, (version, weight_bytes, has_lengths) = json.loads(order)
        params, schema = self._params(settings), self.ring.schema_for(version)
        form = schema.encoded, {0: 0, 4: 4, 8: 8}[weight_bytes], bool(has_lengths)
        widths = PackedOutput(*form, NO_BLOBS).widths(params.length)
        check_size(sum(sizes := [width * _count(count, 1) for width in widths]))
        return _kind(kind), params, DrawOptions(*options), count, form, sizes

    def _params(self, settings: list[Any]) -> SamplerParams:
        params = SamplerParams(*settings)
        if not (
            0 < params.length <= MAX_PAYLOAD
            and 0 <= params.alpha <= MAX_ALPHA
            and 0 <= params.eps <= MAX_PRIORITY
            and 0 <= params.beta < math.inf
        ):
            raise ValueError(f"no sampler has {params}")
        return params._replace(lowers_maximum=False) if self.ring.readonly else params

    def _on_claim(self, _: Bytes, count: int, bound: int, restarts: int) -> _Reply:
        self.ring.claim(_count(count), _count(bound), restarts)
        return None, None

    def _on_use(self, payload: Bytes, count: int, restarts: int) -> _Reply:
        (tickets,) = packed.pieces(payload, [WORD * _count(count)])
        self.ring.use(packed.integers_at(tickets, count), _count(restarts))
        return None, None

    def _on_changes(self, _: Bytes, columns: list[int]) -> _Reply:
        self.ring.refresh()
        schema = self.ring.schema
        return self.ring.changes(_columns(schema, columns) if schema else []), None

    def _on_wait(self, _: Bytes, count: int, seen: int | None) -> _Reply:
        """Until `count` are allowed, and rows have come since operation `seen`."""
        ring, state, seen = self.ring, self.ring.state(), None if seen is None else _count(seen)
        if not (goal := admission.goal_for_sample(ring, state, _count(count), seen)):
            return None, None
        if state.shut_down:
            raise ShutDown()
        raise Deferred(None, (False, goal), ("wait", count, seen))

    # Priorities

    def _on_update(self, payload: Bytes, count: int, has_generations: bool) -> _Reply:
        parts = payloads.of_update(_count(count), has_generations)
        cells, generations, priorities = packed.pieces(payload, parts)
        _check_priorities(priorities, count)
        self.ring.update_priorities(cells, generations * bool(has_generations), priorities, count)
        return None, None

    def _on_priorities(self, payload: Bytes, count: int) -> _Reply:
        self.ring.require_schema()
        (cells,) = packed.pieces(payload, [WORD * _count(count)])
        data, (priorities,) = packed.blank([PRIORITY_BYTES * count])
        self.ring.read_priorities(cells, count, priorities)
        return None, data

    def _on_maximum(self, _: Bytes, at_least: float) -> _Reply:
        at_least = real_number("a priority", at_least, 0, MAX_PRIORITY)
        return self.ring.running_maximum(0 if self.ring.readonly else at_least), None


@functools.lru_cache(maxsize=64)
def _uniform_order(version: int, count: int) -> str:
    return json.dumps([(False, None), UNIFORM, COUNTED, count, (version, 0, False)])


def _count(value: Any, least: int = 0, most: int = UNBOUNDED) -> int:
    if type(value) is int and least <= value <= most:
        return value
    raise ValueError(f"a count must be a whole number from {least} to {most}, not {value!r}")


def _columns(schema: Schema, columns: list[int], with_streams: bool = False) -> list[int]:
    if len(set(columns)) < len(columns):
        raise ValueError("a column is named twice")
    last = len(schema.columns) - (not with_streams)
    return [whole_number("a column", column, 0, last) for column in columns]


def _placed(schema: Schema, columns: list[int], addresses: list[int]) -> list[int]:
    placed = [0] * (len(schema.columns) + 1)
    for column, address in zip(columns, addresses, strict=True):
        placed[column] = address
    return placed


def _kind(kind: Any) -> tuple[bool, EpisodeColumns | None]:
    prioritized, episodes = kind
    return bool(prioritized), episodes and EpisodeColumns._make([*episodes[:4], tuple(episodes[4])])


def _check_priorities(address: int, count: int) -> None:
    if core.find_bad_priority(address, count) >= 0:
        raise ValueError("a priority must be finite, and not negative")

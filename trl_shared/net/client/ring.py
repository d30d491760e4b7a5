"""A ring on another machine. Each method is one request, unless it has to wait or is too large."""

from functools import partial
from typing import Any

from trl_shared._native import core
from trl_shared.net import frames, payloads
from trl_shared.net.client import writes
from trl_shared.net.client.connection import ConnectedRing
from trl_shared.net.client.index import RemoteIndex
from trl_shared.net.client.pipeline import Pipeline
from trl_shared.net.client.session import Session
from trl_shared.net.payloads import Batch
from trl_shared.ring import admission, packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.blobs import NO_BLOBS, Blobs
from trl_shared.ring.interface import ANY_SLOT, Changes, Counts, State
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.sampler_index import EpisodeColumns, Integers
from trl_shared.ring.schema import PRIORITY_BYTES, WORD
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import poll_rows
from trl_shared.runtime.deadline import DEFAULT_TIMEOUT, Deadline
from trl_shared.runtime.hooks import renew_after_fork


class RemoteRing(ConnectedRing):
    def __init__(self, session: Session, readonly: bool, pipelined: bool) -> None:
        super().__init__(session, readonly)
        self._pipeline = Pipeline(self) if pipelined else None
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._pipeline = None  # the parent sends what it holds
        self._lost = 0  # the child's streams are new, and their ids may be lower

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRing, (self.session, self.readonly, self._pipeline is not None)

    def close(self) -> None:
        try:
            if self._pipeline:
                self._pipeline.close()
            if not self.closed:
                self.flush()
        finally:
            self.session.close()

    # Writes

    def append(
        self,
        sources: list[int],
        rows: int,
        slots: int = 0,
        timeout: float | None = None,
        at: int = ANY_SLOT,
        streams: Streams | None = None,
        priorities: int = 0,
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        self.check_writable()
        if not rows:
            return 0
        deadline = Deadline(timeout)

        def send() -> int:
            schema, stream = (
                self.schema_for(len(sources)),
                self._stream_of(streams or self._streams),
            )
            limit, lanes = self._limit or NO_LIMIT, schema.lane_count
            if not limit.fits_write(rows * lanes):  # G5: refused before its first piece
                self.flush(timeout)
                admission.bound_for_write(limit, self.state(), rows, lanes)
            whole = Batch(len(sources), rows, stream, at, bool(priorities))
            return self._send_all(whole, [*sources, 0, priorities], blobs, slots, deadline)

        return deadline.run(send)

    def restore(
        self, sources: list[int], rows: int, streams: int, priorities: int, blobs: Blobs
    ) -> None:
        self.check_writable()
        whole = Batch(len(sources), rows, payloads.RESTORED, ANY_SLOT, True)
        self._send_all(whole, [*sources, streams, priorities], blobs, 0, Deadline(DEFAULT_TIMEOUT))

    def _send_all(
        self, whole: Batch, addresses: list[int], blobs: Blobs, slots: int, deadline: Deadline
    ) -> int:
        schema, firsts = blobs.form_of(self.schema_for(whole.columns)), list[Any]()
        step = payloads.most_rows(self.require_schema())  # the server adds zeros for later columns
        for start in range(0, whole.rows, step):
            count, at = min(step, whole.rows - start), ANY_SLOT if start else whole.at
            batch = Batch(whole.columns, count, whole.stream, at, whole.has_priorities)
            parts, sent, payload = payloads.of_append(schema, batch), [*addresses, 0], None
            if schema.coded:
                payload, parts[-1] = payloads.with_values(schema, addresses, parts, count)
                batch, sent = batch._replace(blob_bytes=parts[-1]), packed.pieces(payload, parts)
            firsts.append(self._send(batch, sent, parts, payload, deadline))
            if isinstance(firsts[-1], list):  # a ranked ring's slots
                if slots:
                    packed.integers_at(slots + WORD * start, count)[:] = firsts[-1]
                firsts[-1] = 0
            elif slots and firsts[-1] < 0:
                packed.integers_at(slots + WORD * start, count).fill(-1)
            elif slots:
                core.fill_slots(slots + WORD * start, firsts[-1], count, schema.capacity)
            if start + count < whole.rows:
                sizes = [*(count * width for width in schema.widths), *parts[-3:-1]]
                addresses = _shifted(addresses, sizes)
        return int(firsts[0])

    def _send(
        self, batch: Batch, addresses: list[int], parts: list[int], payload: Any, deadline: Deadline
    ) -> int:
        """Returns the batch's first ticket, or -1 if it is pipelined. It may be packed already."""
        try:
            if self._pipeline and batch.at == ANY_SLOT:
                self._pipeline.put(batch, addresses, parts, deadline)
                return -1
            self.flush(deadline.left())
            payload = packed.Pieces(addresses, parts) if payload is None else payload
            return writes.append(self, [batch], payload, deadline)[0]
        except (ConnectionError, TimeoutError, KeyboardInterrupt) as error:
            if not isinstance(error, writes.NotWritten):
                self.lose_streams(batch.stream)
            raise

    def flush(self, timeout: float | None = None) -> None:
        if self._pipeline:
            self._pipeline.flush(Deadline(timeout))

    def persist(self, timeout: float | None = None) -> None:
        if self.is_persistent and not self.readonly:
            (deadline := Deadline(timeout)).run(self._await_sync, deadline)

    def _await_sync(self, deadline: Deadline) -> None:
        answer = self.session.ask("persist", [None], None)
        while not answer.is_met:
            if not (wait := deadline.interval(frames.LONGEST_WAIT)):
                raise TimeoutError(
                    f"the disk of {self.session.link} is still being synced; flush() again"
                )
            answer = self.session.ask("persist", [answer.result], None, wait)

    def _change(self, request: str, *arguments: Any, payload: packed.Bytes | None = None) -> None:
        self.check_writable()
        self.flush()
        self.session.call(request, *arguments, payload=payload)

    def edit(
        self,
        sources: list[int],
        rows: int,
        tickets: int,
        since: Any = None,
        timeout: float | None = None,
        blobs: Blobs = NO_BLOBS,
    ) -> int:
        self.check_writable()
        self.flush(timeout)
        schema, gone = self.schema_for(len(sources)), 0
        columns = [column for column, address in enumerate(sources) if address]
        step = schema.piece_rows(columns)
        step = min(step, payloads.most_rows(schema)) if schema.coded else step
        for start in range(0, rows, step):
            count = min(step, rows - start)
            addresses = _shifted([*sources, tickets], [start * w for w in (*schema.widths, WORD)])
            payload = payloads.pack(
                schema, addresses, payloads.by_column(schema, sources, count), count
            )
            arguments = len(sources), columns, count, since
            if skipped := writes.edit(self, arguments, payload, Deadline(timeout)):
                gone = start + skipped
        return gone

    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        self._change("restart", written, ticket, inserted, taken)

    def reserve_values(self, size: int) -> None:
        self._change("reserve", size)

    def shutdown(self) -> None:
        self.check_writable()
        try:
            # Under a limit, only the shutdown may be able to end a pipelined write.
            self.flush(None if self.is_unlimited else self.session.timeout)
        finally:
            writes.shutdown(self)

    # Reads

    def read(
        self,
        indices: int,
        count: int,
        targets: list[int],
        generations: int = 0,
        parts: int = 1,
        blobs: Blobs = NO_BLOBS,
        streams: int = 0,
    ) -> None:
        schema, wanted = blobs.form_of(self.schema_for(len(targets))), [*targets, streams]
        columns = [column for column, address in enumerate(wanted) if address]
        widths = [*(width // parts for width in schema.widths), WORD, WORD]
        step = max(1, schemas.PIECE_BYTES // sum(payloads.of_rows(schema, columns, 1, parts)))
        step = min(step, payloads.most_rows(schema)) if schema.coded else step
        for start in range(0, count, step):
            rows = min(step, count - start)
            payload = packed.pack([indices + WORD * start], [WORD * rows])
            addresses = _shifted([*wanted, generations], [start * width for width in widths])
            sizes = payloads.by_column(schema, wanted, rows, parts)
            is_in_place = generations and not schema.coded
            into = partial(packed.Pieces, addresses, sizes) if is_in_place else None
            arguments = len(targets), columns, rows, parts
            data = self.session.ask("read", arguments, payload, into=into).payload
            if not isinstance(data, packed.Pieces):
                payloads.unpack(packed.given(data), schema, addresses, sizes, blobs)

    def new_index(self, prioritized: bool, episodes: EpisodeColumns | None) -> RemoteIndex:
        return RemoteIndex(self, prioritized, episodes)

    def claim(self, count: int, bound: int, restarts: int) -> None:
        self.session.call("claim", count, bound, restarts)

    def use(self, tickets: Integers, restarts: int) -> None:
        payload = packed.pack([tickets.ctypes.data], [tickets.nbytes])
        self.session.call("use", tickets.size, restarts, payload=payload)

    def changes(self, columns: list[int]) -> Changes:
        self.flush()
        state, *rest = self.session.call("changes", columns)[0]
        return Changes(State._make(state), *rest)

    def await_rows(self, count: int, seen: int | None, seconds: float) -> tuple[bool, Counts]:
        if self.is_exempt:
            return poll_rows(self, count, seconds)
        answer = self.session.ask("wait", (count, seen), None, min(seconds, frames.LONGEST_WAIT))
        counts = Counts.of(State._make(answer.state))
        # The server itself refuses a wait after a shutdown. One that came since its check may
        # have freed a queue's last rows.
        return answer.is_met, counts if answer.is_met else counts._replace(shut_down=0)

    # Priorities

    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        payload = packed.pack(
            [cells, generations, priorities], payloads.of_update(count, generations)
        )
        self._change("update", count, bool(generations), payload=payload)

    def read_priorities(self, cells: int, count: int, priorities: int) -> None:
        data = self.session.call("priorities", count, payload=packed.pack([cells], [WORD * count]))[
            1
        ]
        packed.unpack(packed.given(data), [priorities], [PRIORITY_BYTES * count])

    def running_maximum(self, at_least: float = 0.0) -> float:
        maximum: float = self.session.call("maximum", at_least)[0]
        return maximum


def _shifted(addresses: list[int], offsets: list[int]) -> list[int]:
    return [at and at + offset for at, offset in zip(addresses, offsets, strict=True)]

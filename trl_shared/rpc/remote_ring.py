"""A ring on another machine. Each method is one request, unless it has to wait or is too large."""

import errno
import secrets
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from trl_shared._native import core
from trl_shared.ring import blobs, gate, packed
from trl_shared.ring import schema as schemas
from trl_shared.ring.base import ANY_SLOT, AnyRing
from trl_shared.ring.deadline import PATIENCE, Deadline
from trl_shared.ring.draws import Marks
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import PRIORITY_BYTES, WORD, Schema, Settings
from trl_shared.ring.state import State
from trl_shared.ring.streams import Streams
from trl_shared.rpc import frames, sizes, tails, writes
from trl_shared.rpc.pipeline import Pipeline
from trl_shared.rpc.receipts import Receipts
from trl_shared.rpc.remote_index import RemoteIndex
from trl_shared.rpc.session import Session
from trl_shared.rpc.sizes import Batch
from trl_shared.shm.forks import renew_after_fork

_CANCEL_WAIT = 0.1  # seconds between looks at a cancel event, as in TorchRL


class RemoteRing(AnyRing):
    transport = "network"

    def __init__(self, session: Session, readonly: bool, pipelined: bool) -> None:
        greeting = session.greeting
        self.session, self.receipts = session, Receipts(session)
        self.settings = Settings.checked(**greeting["settings"])
        self.readonly = readonly or greeting["readonly"]
        self.id, self.kind = greeting["id"], greeting["kind"]
        self.is_on_disk = greeting["kept"]
        self.name, self.defaults = greeting["name"], greeting["defaults"]
        self._schema: Schema | None = None
        self._limit: Limit | None = None
        self._streams = Streams()
        self._lost = 0  # stream ids up to this one may lack rows
        self._pipeline = Pipeline(self) if pipelined else None
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._pipeline = None  # the parent sends what it holds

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

    @property
    def closed(self) -> bool:
        return self.session.closed

    def damaged(self, what: str) -> OSError:
        message = f"the buffer of {self.session.link} is damaged ({what}); make a new one there"
        return OSError(errno.EBADMSG, message)

    # The limit and the schema

    @property
    def limit(self) -> Limit | None:
        if self._limit is None:
            self._learn("describe")
        return self._limit

    @property
    def schema(self) -> Schema | None:
        if self._schema is None:
            self._learn("describe")
        return self._schema

    def offer_limit(self, limit: Limit) -> None:
        self._learn("limit", asdict(limit))

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        self._learn("define", schema.to_record(), first_rows)
        return self.require_schema()

    def _learn(self, request: str, *arguments: Any) -> None:
        schema, limit = self.session.call(request, *arguments)[0]
        if limit:
            self._limit = Limit.checked(self.settings, **limit)
            self.is_unlimited = self._limit == NO_LIMIT
        if schema and self._schema is None:
            self._schema = Schema.from_record(schema, self.settings)

    # Counts

    def state(self) -> State:
        return State._make(self.session.ask("count", (core.SEEDS, 0), None).state)

    def last_state(self) -> State:
        return self.session.state

    def count(self, counter: int, amount: int = 0) -> int:
        value: int = self.session.call("count", counter, amount)[0]
        return value

    def heap_use(self) -> tuple[int, int]:
        used, budget = self.session.call("heap")[0]
        return used, budget

    def new_seed(self) -> int:
        # With no request, as a copy gets its seed wherever it is unpickled or forked.
        return secrets.randbits(64)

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
    ) -> int:
        self.check_writable()
        if not rows:
            return 0
        deadline = Deadline(timeout)

        def send() -> int:
            schema, stream = self.require_schema(), self._stream_of(streams or self._streams)
            limit, lanes = self._limit or NO_LIMIT, schema.lane_count
            if not limit.fits_write(rows * lanes):  # G5: refused before its first piece
                self.flush(timeout)
                gate.bound_for_write(limit, self.state(), rows, lanes)
            whole = Batch(rows, stream, at, bool(priorities))
            return self._send_all(whole, [*sources, 0, priorities], slots, deadline)

        return deadline.run(send)

    def restore(self, sources: list[int], rows: int, priorities: int) -> None:
        self.check_writable()
        whole = Batch(rows, sizes.RESTORED, ANY_SLOT, True)
        self._send_all(whole, [*sources, priorities], 0, Deadline(PATIENCE))

    def _send_all(self, whole: Batch, addresses: list[int], slots: int, deadline: Deadline) -> int:
        schema, firsts = self.require_schema(), []
        for start in range(0, whole.rows, step := sizes.most_rows(schema)):
            count, at = min(step, whole.rows - start), ANY_SLOT if start else whole.at
            tail = (
                blobs.joined(blobs.extents_in(schema, addresses, count)) if schema.coded else None
            )
            address, size = (0, 0) if tail is None else (tail.ctypes.data, tail.size)
            batch = Batch(count, whole.stream, at, whole.has_priorities, size)
            parts = sizes.of_append(schema, batch)
            firsts.append(self._send(batch, [*addresses, address], parts, deadline))
            if slots and firsts[-1] < 0:
                packed.integers_at(slots + WORD * start, count).fill(-1)
            elif slots:
                core.fill_slots(slots + WORD * start, firsts[-1], count, schema.capacity)
            addresses = _shifted(addresses, parts[:-1])
        return firsts[0]

    def _send(
        self,
        batch: Batch,
        addresses: list[int],
        parts: list[int],
        deadline: Deadline,
    ) -> int:
        """Returns the batch's first ticket, or -1 if it is only on its way."""
        try:
            if self._pipeline and batch.at == ANY_SLOT:
                self._pipeline.put(batch, addresses, parts, deadline)
                return -1
            self.flush(deadline.left())
            return writes.append(self, [batch], packed.pack(addresses, parts), deadline)[0]
        except (ConnectionError, TimeoutError, KeyboardInterrupt) as error:
            if not isinstance(error, writes.NotWritten):
                self.lose_streams(batch.stream)
            raise

    def lose_streams(self, last: int) -> None:
        """Later rows must not pass for the next steps after ones that may be missing."""
        self._lost = max(self._lost, last)

    def _stream_of(self, streams: Streams) -> int:
        if streams.current(self.new_stream) <= self._lost:
            streams.end()
        return streams.current(self.new_stream)

    def flush(self, timeout: float | None = None) -> None:
        if self._pipeline:
            self._pipeline.flush(Deadline(timeout))

    def persist(self, timeout: float | None = None) -> None:
        if self.is_on_disk and not self.readonly:
            (deadline := Deadline(timeout)).run(self._await_sync, deadline)

    def _await_sync(self, deadline: Deadline) -> None:
        answer = self.session.ask("persist", [None], None)
        while not answer.is_met:
            if not (wait := deadline.within(frames.LONGEST_WAIT)):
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
    ) -> int:
        self.check_writable()
        self.flush(timeout)
        schema, gone = self.require_schema(), 0
        columns = [column for column, address in enumerate(sources) if address]
        step = schema.piece_rows(columns)
        step = min(step, sizes.most_rows(schema)) if schema.coded else step
        for start in range(0, rows, step):
            count, offsets = min(step, rows - start), sizes.of_rows(schema, columns, start)
            addresses = _shifted([*filter(None, sources), tickets], offsets)
            payload = packed.pack(addresses, sizes.of_rows(schema, columns, count))
            payload = tails.attach(payload, blobs.extents_in(schema, sources, count, start=start))
            if skipped := writes.edit(self, (columns, count, since), payload, Deadline(timeout)):
                gone = start + skipped
        return gone

    def restart(
        self, *, ticket: int = 0, written: int | None = None, inserted: int = 0, taken: int = 0
    ) -> None:
        self._change("restart", written, ticket, inserted, taken)

    def shutdown(self) -> None:
        self.check_writable()
        try:
            # Under a limit, only the shutdown may be able to end what is on its way.
            self.flush(None if self.is_unlimited else self.session.timeout)
        finally:
            writes.shutdown(self)

    # Reads

    def read(
        self, indices: int, count: int, targets: list[int], generations: int = 0, parts: int = 1
    ) -> None:
        schema = self.require_schema()
        columns = [column for column, address in enumerate(targets) if address]
        step = max(1, schemas.PIECE_BYTES // sum(sizes.of_rows(schema, columns, 1, parts)))
        step = min(step, sizes.most_rows(schema)) if schema.coded else step
        for start in range(0, count, step):
            rows, offsets = min(step, count - start), sizes.of_rows(schema, columns, start, parts)
            payload = packed.pack([indices + WORD * start], [WORD * rows])
            data = self.session.call("read", columns, rows, parts, payload=payload)[1]
            addresses = _shifted([*filter(None, targets), generations], offsets)
            cells = blobs.extents_in(schema, targets, rows, parts, start)
            tails.unpack(
                packed.given(data), addresses, sizes.of_rows(schema, columns, rows, parts), cells
            )

    def new_index(self, prioritized: bool, marks: Marks | None) -> RemoteIndex:
        return RemoteIndex(self, prioritized, marks)

    def allowance(self, count: int) -> int:
        return gate.allowance(self, self.state(), count)

    def claim(self, count: int, bound: int, restarts: int) -> None:
        self.session.call("claim", count, bound, restarts)

    def wait_for_rows(
        self,
        count: int,
        can_draw: Callable[[], bool],
        deadline: Deadline,
        cancelled: Callable[[], bool] | None,
    ) -> bool:
        if self.samples_freely:
            return deadline.run(
                gate.poll_for_rows, self, count, can_draw, deadline, cancelled or bool
            )
        longest = _CANCEL_WAIT if cancelled else frames.LONGEST_WAIT

        def ask_until_met() -> bool:
            seen, has_waited = None, False
            while not (cancelled and cancelled()):
                wait = deadline.within(longest) if has_waited else 0
                if self.session.ask("wait", (count, seen), None, wait)[0]:
                    seen = self.session.state.operation
                    if can_draw():
                        return True
                if not deadline.nap():
                    break
                if not has_waited:
                    has_waited = bool(self.count(core.SAMPLE_WAITS, 1))
            return False

        return deadline.run(ask_until_met)

    @property
    def samples_freely(self) -> bool:
        """The server would charge this read-only handle's samples to the rate limit."""
        return self.readonly and not self.is_unlimited and not self.is_queue

    # Priorities

    def update_priorities(self, cells: int, generations: int, priorities: int, count: int) -> None:
        payload = packed.pack([cells, generations, priorities], sizes.of_update(count, generations))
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

"""A remote ring's session, limit, schema and counts."""

import errno
import secrets
from dataclasses import asdict
from typing import Any

from trl_shared._native import core
from trl_shared.net.client.receipts import Receipts
from trl_shared.net.client.session import Session
from trl_shared.ring.interface import Counts, Memory, Ring, State
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.streams import Streams


class ConnectedRing(Ring):
    """The part of `RemoteRing` that moves no rows."""

    transport = "network"

    def __init__(self, session: Session, readonly: bool) -> None:
        server_info = session.server_info
        self.session, self.receipts = session, Receipts(session)
        self.settings = Settings.checked(**server_info["settings"])
        self.readonly = readonly or server_info["readonly"]
        self.id, self.kind = server_info["id"], server_info["kind"]
        self.is_persistent = server_info["kept"]
        self.name, self.defaults = server_info["name"], server_info["defaults"]
        self._schema: Schema | None = None
        self._column_count = 0
        self._limit: Limit | None = None
        self._streams = Streams()
        self._lost = 0  # stream ids up to this one may lack rows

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

    def refresh(self) -> None:
        self._learn("describe")

    def grow(self, schema: Schema, spare: int = 0) -> None:
        self.check_writable()
        self._learn("grow", schema.to_record(), spare)

    def _learn(self, request: str, *arguments: Any) -> None:
        schema, limit = self.session.call(request, *arguments)[0]
        if limit:
            self._limit = Limit.checked(self.settings, **limit)
            self.is_unlimited = self._limit == NO_LIMIT
        if schema and (count := len(schema["columns"])) > self._column_count:
            found = Schema.from_record(schema, self.settings)
            if count > self._column_count:  # another thread may have learnt of a later version
                self._schema, self._column_count = found, count

    # Counts

    def state(self) -> State:
        return State._make(self.session.ask("count", (core.SEEDS, 0), None).state)

    def counts(self, cached: bool = False) -> Counts:
        return Counts.of(self.session.state if cached else self.state())

    def count(self, counter: int, amount: int = 0) -> int:
        value: int = self.session.call("count", counter, amount)[0]
        return value

    def memory(self) -> Memory:
        return Memory._make(self.session.call("memory")[0])

    def new_seed(self) -> int:
        # With no request, as a copy gets its seed wherever it is unpickled or forked.
        return secrets.randbits(64)

    @property
    def is_exempt(self) -> bool:
        """Whether this handle's samples are free of the rate limit. The server would count them."""
        return self.readonly and not self.is_unlimited and not self.is_queue

    # Streams

    def lose_streams(self, last: int) -> None:
        """Later rows must not pass for the next steps after ones that may be missing."""
        self._lost = max(self._lost, last)

    def _stream_of(self, streams: Streams) -> int:
        if streams.current(self.new_stream) <= self._lost:
            streams.end()
        return streams.current(self.new_stream)

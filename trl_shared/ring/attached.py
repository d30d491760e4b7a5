"""One process's mappings of a ring: opening it, its limit and schema, and its counts."""

import os
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from trl_shared._native import core
from trl_shared.ring import disk, files, gate
from trl_shared.ring.base import BUFFER, AnyRing
from trl_shared.ring.errors import (
    ShutDown,
    closed_handle,
)
from trl_shared.ring.heap import Heap
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.state import State
from trl_shared.ring.streams import Streams
from trl_shared.shm.records import damaged
from trl_shared.shm.segment import Furnish, Segment

_Self = TypeVar("_Self", bound="Attached")


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise closed_handle()


class Attached(AnyRing):
    """The part of `Ring` that moves no rows."""

    transport = "shm"
    is_local = True
    # For each server of this process on an address: its ring's id, and how a handle is pickled.
    routes: ClassVar[list[tuple[str, Callable[[Any], tuple[Any, ...]]]]] = []

    def __init__(
        self, segment: Segment, readonly: bool = False, kind: str = BUFFER, force: bool = False
    ) -> None:
        self.segment, self.kind = segment.of_kind(kind), kind
        self.readonly = readonly
        self.settings = files.read_settings(segment)
        self._creator = os.getpid() if segment.is_new else None
        self.id = segment.id
        self.name, self.defaults = segment.name, segment.record["defaults"]
        self._schema: Schema | None = None
        self._capacity = self._piece_rows = self._lanes = 0
        self._limit: Limit | None = None
        self._streams = Streams()
        self._has_receipts = False
        self.heap: Heap | None = None  # known with the schema
        self.native = core.Core()
        if self.native.open(os.fsencode(segment.path)) != core.DONE:
            raise damaged(segment.path, "the control file, or another C library made it")
        if segment.is_kept:
            disk.join(segment.path, self.native, force)
            if segment.is_new:
                self.persist()
            segment.when_last.append(self._persist_at)

    @classmethod
    def open(
        cls: type[_Self],
        settings: Settings,
        name: str | None = None,
        parent: str | os.PathLike[str] | None = None,
        defaults: dict[str, Any] | None = None,
        limit: Limit | None = None,
        path: str | os.PathLike[str] | None = None,
        force: bool = False,
    ) -> _Self:
        """Opens the ring of that name or path, or makes one. `defaults` are for whoever attaches.

        With no `limit`, one that exists keeps its own, and a new one can still be given one.
        """
        furnish = partial(files.furnish, BUFFER, settings, limit, defaults or {})
        if path is not None:
            ring = cls(Segment.on_disk(path, partial(_furnish_on_disk, furnish)), force=force)
        elif name is not None:
            ring = cls(Segment.find_or_create(name, furnish))
        else:
            return cls(Segment.create(furnish, parent))
        if ring.settings != settings:
            ring.close()
            raise ValueError(
                f"the buffer {name or str(path)!r} has {ring.settings}, not {settings}; pass the "
                "same settings, use trl_shared.attach, or to start anew, trl_shared.unlink(name) "
                "or another path"
            )
        return ring

    def close(self) -> None:
        # A call in another thread keeps its own reference, and so its mappings.
        self.native = cast(core.Core, _Closed())
        self.segment.close()

    @staticmethod
    @abstractmethod
    def _persist_at(path: Path) -> None:
        """For the last process to let go of a ring on a disk."""

    @property
    def is_creator(self) -> bool:
        return self._creator == os.getpid()

    @property
    def closed(self) -> bool:
        return isinstance(self.native, _Closed)

    def __reduce__(self) -> tuple[Any, ...]:
        self.state()  # refuses a closed handle
        if route := dict(self.routes).get(self.id):
            return route(self)
        return type(self), (self.segment, self.readonly, self.kind)

    # The limit

    @property
    def limit(self) -> Limit | None:
        if self._limit is None and (limit := files.read_limit(self.segment.path, self.settings)):
            self._limit, self.is_unlimited = limit, limit == NO_LIMIT
        return self._limit

    def offer_limit(self, limit: Limit) -> None:
        self.check_writable()
        files.publish_limit(self.segment.path, limit)

    # The schema

    @property
    def schema(self) -> Schema | None:
        if self._schema is None:
            has_rows = self.state().cursor > 0  # first, as rows come only after a schema
            if found := files.read_schema(self.segment.path, self.settings):
                schema, columns = found
                files.upgrade(self.segment, schema, columns)
                if self.limit is None:
                    raise damaged(self.segment.path, "its limit is missing")
                sizes = schema.capacity, schema.lane_count, schema.log_length, schema.max_journal
                if self.native.bind(os.fsencode(columns), *sizes, schema.widths) != core.DONE:
                    raise damaged(columns, "a column is missing or cut short")
                self._capacity, self._piece_rows = schema.capacity, schema.piece_rows()
                self._lanes, self.columns = schema.lane_count, columns
                self.heap = Heap(columns, self.settings, schema) if schema.coded else None
                self._schema = schema  # last, as other threads go by it
            elif has_rows:
                raise damaged(self.segment.path, "it has rows but no schema")
        return self._schema

    def damaged(self, what: str) -> OSError:
        return damaged(self.segment.path, what)

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        if (state := self.state()).shut_down:
            raise ShutDown()
        if self.schema is None:
            gate.bound_for_write(self.limit or NO_LIMIT, state, first_rows, schema.lane_count)
            files.publish_schema(self.segment.path, self.settings, schema, first_rows)
        return self.require_schema()

    # Counts

    def state(self) -> State:
        return State._make(self.native.state())

    def size(self) -> int:
        return self.native.size()

    def transitions(self, rows: int) -> int:
        if rows and not self._lanes:
            self.require_schema()
        return rows * self._lanes

    def count(self, counter: int, amount: int = 0) -> int:
        return self.native.count(counter, amount)

    def heap_use(self) -> tuple[int, int]:
        return (self.heap.used, self.heap.budget) if self.schema and self.heap else (0, 0)

    def count_sample(self, transitions: int) -> None:
        self.native.count_sample(transitions)


def _furnish_on_disk(furnish: Furnish, folder: Path) -> dict[str, Any]:
    record = furnish(folder)
    disk.mark_present(folder)
    return record

"""One process's mappings of a ring: opening it, its limit and schema, and its counts."""

import contextlib
import errno
import os
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from trl_shared._native import core
from trl_shared.ring import admission
from trl_shared.ring.blobs import Blobs, extents_in
from trl_shared.ring.errors import (
    Conflict,
    DeadSlot,
    Limited,
    ReceiptExpired,
    ShutDown,
    closed_handle,
)
from trl_shared.ring.interface import BUFFER, State
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.local import durability, files, migration
from trl_shared.ring.local.compaction import HeapRing
from trl_shared.ring.local.heap import Heap
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.streams import Streams
from trl_shared.shm.folder import RECORD
from trl_shared.shm.records import damaged, removed
from trl_shared.shm.segment import CreateFiles, Segment

_Self = TypeVar("_Self", bound="MappedRing")
_T = TypeVar("_T")


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise closed_handle()


class MappedRing(HeapRing):
    """The part of `LocalRing` that moves no rows."""

    transport = "shm"
    is_local = True
    # For each server of this process on an address: its ring's id, and how a handle is pickled.
    routes: ClassVar[list[tuple[str, Callable[[Any], tuple[Any, ...]]]]] = []

    def __init__(
        self, segment: Segment, readonly: bool = False, kind: str = BUFFER, force: bool = False
    ) -> None:
        self.segment, self.kind = segment.of_kind(kind), kind
        self.folder, self.readonly = segment.path, readonly
        self.settings = files.read_settings(segment)
        self._creator = os.getpid() if segment.is_new else None
        self.id, self.is_persistent = segment.id, segment.is_persistent
        self.name, self.defaults = segment.name, segment.record["defaults"]
        self._schema: Schema | None = None
        self._capacity = self._piece_rows = self._lanes = 0
        self._limit: Limit | None = None
        self._streams = Streams()
        self._has_receipts = False
        self.heap: Heap | None = None  # known with the schema
        self.native = core.Core()
        try:
            self._map_control(force)
        except BaseException:
            segment.close()
            raise

    def _map_control(self, force: bool) -> None:
        segment = self.segment
        if (outcome := self.native.open(os.fsencode(segment.path))) == core.OUTDATED:
            migration.migrate(segment)
        elif outcome != core.DONE:
            raise self.damaged("the control file")
        if segment.is_persistent:
            durability.join(segment.folder, self.native, force)
            segment.folder.call_when_last(self._persist_at)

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
        exclusive: bool = False,
        fill: Callable[[_Self], object] = bool,
    ) -> _Self:
        """Opens the ring of that name or path, or makes one. `defaults` are for whoever attaches.

        With no `limit`, one that exists keeps its own, and a new one can still be given one.
        `fill` gets a new ring before any other process can find it.
        """
        create_files = partial(files.create_files, BUFFER, settings, limit, defaults or {})

        def fill_new(segment: Segment) -> None:
            with contextlib.closing(cls(segment)) as ring:
                fill(ring)
                ring.persist()

        if path is not None:
            create_files = partial(_create_persistent_files, create_files)
            segment = Segment.find_or_create_on_disk(path, create_files, fill_new)
        elif name is not None:
            segment = Segment.find_or_create(name, create_files, fill_new)
        else:
            segment = Segment.create(create_files, parent, fill_new)
        try:
            _check_wanted(segment, settings, exclusive, name or str(path))
        except BaseException:
            segment.close()
            raise
        return cls(segment, force=force)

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
        self.use_files(files.publish_limit, self.segment.path, limit)

    # The schema

    @property
    def schema(self) -> Schema | None:
        if self._schema is None:
            has_rows = self.state().cursor > 0  # first, as rows come only after a schema
            if found := files.read_schema(self.segment.path, self.settings):
                schema, columns = found
                if self.limit is None:
                    raise self.damaged("its limit is missing")
                sizes = schema.capacity, schema.lane_count, schema.log_length, schema.max_journal
                if self.native.bind(os.fsencode(columns), *sizes, schema.widths) != core.DONE:
                    raise self.damaged("a column is missing or cut short")
                self._capacity, self._piece_rows = schema.capacity, schema.piece_rows()
                self._lanes, self.columns = schema.lane_count, columns
                self.heap = (
                    self.use_files(Heap, columns, self.settings, schema) if schema.coded else None
                )
                self._schema = schema  # last, as other threads go by it
            elif has_rows:
                raise self.damaged("it has rows but no schema")
        return self._schema

    def damaged(self, what: str) -> Exception:
        return self.explain(damaged(self.segment.path, what))

    def explain(self, error: OSError) -> Exception:
        """The cause of a failure to use the ring's files."""
        if self.closed:  # by another thread, which may have removed the files too
            return closed_handle()
        return error if (self.segment.path / RECORD).exists() else removed(self.segment.path)

    def error(self, outcome: int) -> Exception:
        if outcome == core.SHUT_DOWN:
            return ShutDown()
        if outcome == core.CONFLICT:
            return Conflict("another write came first")
        if outcome == core.RECEIPT_EXPIRED:
            return ReceiptExpired()
        if outcome == core.LIMITED:
            return Limited()
        if outcome == core.DEAD_SLOT:
            return DeadSlot(f"an index names no row; the buffer holds {self.size()} rows")
        return self.damaged("the control file or a journal")

    def use_files(self, work: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return work(*arguments)
        except OSError as error:
            raise self.explain(error) from None

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        if (state := self.state()).shut_down:
            raise ShutDown()
        if self.schema is None:
            admission.bound_for_write(self.limit or NO_LIMIT, state, first_rows, schema.lane_count)
            self.use_files(
                files.publish_schema, self.segment.path, self.settings, schema, first_rows
            )
        return self.require_schema()

    def fetch(self, blobs: Blobs, targets: list[int], count: int, parts: int) -> bool:
        """Reads the heap's values for rows that were just copied. False if any row has gone."""
        heap = self.heap
        return not heap or self.use_files(
            heap.fetch, blobs, extents_in(heap.schema, targets, count, parts)
        )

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

    def count_sample(self, transitions: int, calls: int = 1) -> None:
        self.native.count_sample(transitions, calls)


def _check_wanted(segment: Segment, settings: Settings, exclusive: bool, target: str) -> None:
    if exclusive and not segment.is_new:
        raise FileExistsError(
            errno.EEXIST,
            "a buffer is there already, perhaps another job's; use another name or path, or remove "
            "it with trl-shared rm",
            target,
        )
    if (stored := files.read_settings(segment.of_kind(BUFFER))) != settings:
        raise ValueError(
            f"the buffer {target!r} has {stored}, not {settings}; pass the same settings, use "
            "trl_shared.attach, or to start anew, trl_shared.unlink(name) or another path"
        )


def _create_persistent_files(create_files: CreateFiles, folder: Path) -> dict[str, Any]:
    record = create_files(folder)
    durability.mark_present(folder)
    return record

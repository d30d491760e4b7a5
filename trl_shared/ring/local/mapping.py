"""One process's mappings of a ring: opening it, its limit, schema and counts, and committing."""

import contextlib
import errno
import os
from abc import abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from trl_shared._native import core
from trl_shared.ring import admission, growth
from trl_shared.ring.errors import (
    AlreadyWritten,
    ArenaFull,
    Conflict,
    DeadSlot,
    Limited,
    Outgrown,
    ReceiptExpired,
    ShutDown,
    closed_handle,
    edit_timeout,
)
from trl_shared.ring.interface import BUFFER, Memory, Ring, State
from trl_shared.ring.limits import NO_LIMIT, Limit, Ranking
from trl_shared.ring.local import durability, files, heap_migration, migration
from trl_shared.ring.local.arena import Arena, ArenaState
from trl_shared.ring.ranks import rank_column
from trl_shared.ring.schema import Schema, Settings
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import WaitMarker
from trl_shared.runtime import deadline as clock
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.durable import sync
from trl_shared.shm.folder import RECORD
from trl_shared.shm.records import damaged, removed
from trl_shared.shm.reserve import memory_of
from trl_shared.shm.segment import CreateFiles, Segment

_Self = TypeVar("_Self", bound="MappedRing")
_T = TypeVar("_T")

Reply = tuple[int, int, int]  # of an attempt to write


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise closed_handle()


class MappedRing(Ring):
    """The part of `LocalRing` that moves no rows."""

    transport = "shm"
    is_local = True
    is_scratch = False  # see scratch.py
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
        self._capacity = self.piece_rows = self._lanes = self._late = 0
        self._limit: Limit | None = None
        self._streams = Streams()
        self._has_receipts = False
        self._measured = -1, 0  # a version of the files, and their bytes
        self.arena: Arena | None = None  # known with the schema
        self._ranking: Ranking | None = None  # likewise
        self.native = core.Core()
        try:
            self._map_control(force)
        except BaseException:
            segment.close()
            raise

    def _map_control(self, force: bool) -> None:
        segment = self.segment
        if (outcome := self.native.open(os.fsencode(segment.path))) == core.OUTDATED:
            self.use_files(migration.migrate, segment, self.settings)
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
        left_out: Collection[str] = (),
    ) -> _Self:
        """Opens the ring of that name or path, or makes one. `defaults` are for whoever attaches.

        With no `limit`, one that exists keeps its own, and a new one can still be given one.
        `fill` gets a new ring before any other process can find it. The settings named in
        `left_out` are only for a new ring.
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
            _check_wanted(segment, settings, left_out, exclusive, name or str(path))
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

    def restore_folder(self) -> None:
        """Makes an unwritten ring in a `scratch_dir` again, if that folder was removed."""
        if not (self.is_scratch and self.is_creator and self._schema is None) or self.closed:
            return
        if self.state().operation or (self.segment.path / RECORD).exists():
            return
        # Under a new path, so that any handle which others have on the old ring fails loudly.
        create_files = partial(
            files.create_files, BUFFER, self.settings, self._limit, self.defaults
        )
        segment, native = Segment.create(create_files, self.segment.path.parent), core.Core()
        native.open(os.fsencode(segment.path))
        for counter in (core.STREAMS, core.SEEDS, core.PRIORITIZED):
            native.count(counter, self.count(counter))
        self.segment, self.folder, self.id, self.native = segment, segment.path, segment.id, native

    def __reduce__(self) -> tuple[Any, ...]:
        self.state()  # refuses a closed handle
        self.restore_folder()
        if route := dict(self.routes).get(self.id):
            return route(self)
        return type(self), (self.segment, self.readonly, self.kind)

    # The limit

    @property
    def limit(self) -> Limit | None:
        if self._limit is None and (limit := files.read_limit(self.segment.path, self.settings)):
            self._limit, self.is_unlimited = limit, limit == NO_LIMIT
        return self._limit

    @property
    def known_limit(self) -> Limit | None:
        """Without looking for one."""
        return self._limit

    def offer_limit(self, limit: Limit) -> None:
        self.check_writable()
        self.restore_folder()
        self.use_files(files.publish_limit, self.segment.path, limit)

    # The schema

    @property
    def schema(self) -> Schema | None:
        if self._schema is None:
            self.refresh()
        return self._schema

    @property
    def known_schema(self) -> Schema | None:
        """Without looking for one."""
        return self._schema

    def refresh(self) -> None:
        # These come first, as a schema is published before either changes.
        has_rows, late = self.state().cursor > 0, self.native.late()
        if self._schema is None or late > self._late:
            self._map_schemas()
        if self._schema is None and has_rows:
            raise self.damaged("it has rows but no schema")
        if late > self._late:
            raise self.damaged("the schema of its late columns is missing")

    def _map_schemas(self) -> None:
        paths = self.column_files
        for schema, folder in files.read_schemas(self.segment.path, self.settings, len(paths)):
            if self.limit is None:
                raise self.damaged("its limit is missing")
            if paths and self.is_persistent:  # before the control file counts these columns
                self.use_files(sync, self.segment.path)
            if schema.coded and not self.arena:
                self._map_arena(Arena(folder, self.settings, schema))
            if self._map_columns(schema, folder, len(paths)) != core.DONE:
                raise self.damaged("a column is missing or cut short")
            paths = [*paths, *(folder / str(c) for c in range(len(paths), len(schema.columns)))]
            late, piece_rows = len(paths) - schema.first_count, schema.piece_rows()
            self._capacity, self._lanes = schema.capacity, schema.lane_count
            self.columns, self._ranking = self.columns or folder, self.limit.ranking
            # With no call in between, so that no thread puts an earlier version back.
            if late > self._late or self._schema is None:
                self._late, self.piece_rows, self.column_files = late, piece_rows, paths
                self._schema = schema

    def _map_arena(self, arena: Arena) -> None:
        if arena.bind(self.native, self.is_queue) != core.DONE:
            raise self.damaged("a file of its arena is missing or cut short")
        heap_migration.remove_heap(arena.folder)
        self.arena = arena

    def _map_columns(self, schema: Schema, folder: Path, known: int) -> int:
        integers = {new: old for old, new in schema.widened.items()}
        columns = [
            (width, integers.get(c, -1), schema.codecs[c])
            for c, width in enumerate(schema.file_widths)
        ]
        path = os.fsencode(folder)
        if known:
            return self.native.bind_late(path, known - schema.first_count, columns[known:])
        sizes = schema.capacity, schema.lane_count, schema.log_length, schema.max_journal
        return self.native.bind(path, *sizes, self.is_ranked, columns)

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
        if outcome == core.OUTGROWN:
            return Outgrown()
        if outcome == core.RECEIPT_EXPIRED:
            return ReceiptExpired()
        if outcome == core.REPEATED:
            return AlreadyWritten()
        if outcome == core.FULL:
            return ArenaFull()
        if outcome == core.LIMITED:
            return Limited()
        if outcome == core.DEAD_SLOT:
            return DeadSlot(f"an index names no row; the buffer holds {self.size()} rows")
        return self.damaged("the control file, a journal or a value")

    def use_files(self, work: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return work(*arguments)
        except OSError as error:
            raise self.explain(error) from None

    def define(self, schema: Schema, first_rows: int = 0) -> Schema:
        self.check_writable()
        self.restore_folder()
        if (state := self.state()).shut_down:
            raise ShutDown()
        if self.schema is None:
            admission.bound_for_write(self.limit or NO_LIMIT, state, first_rows, schema.lane_count)
            self._check_ranks(first := schema.as_of(schema.first_count))
            self.use_files(
                files.publish_schema, self.segment.path, self.settings, first, first_rows
            )
            if schema.late and self.require_schema() == first:
                self.grow(schema)
        return self.require_schema()

    def grow(self, schema: Schema, spare: int = 0) -> None:
        self.check_writable()
        while not self.state().shut_down:
            self._map_schemas()  # even those whose publishers died before they counted them
            before = self.require_schema()
            if (grown := growth.merged(before, schema)) is before:
                return
            self._check_ranks(grown)
            path = self.segment.path
            self.use_files(files.publish_growth, path, self.settings, grown, before, spare)
        raise ShutDown()

    def _check_ranks(self, schema: Schema) -> None:
        if ranking := (self.limit or NO_LIMIT).ranking:
            rank_column(schema, ranking)

    # Committing

    def commit(
        self, attempt: Callable[..., Reply], arguments: tuple[Any, ...], timeout: float | None
    ) -> int:
        """Repeats an attempt until it commits. One that fails has changed nothing (G5)."""
        if self.readonly:
            self.check_writable()
        deadline = None
        while True:
            outcome, value, detail = attempt(*arguments)
            if outcome == core.DONE:
                return value
            deadline = deadline or Deadline(clock.DEFAULT_TIMEOUT if timeout is None else timeout)
            if outcome == core.BLOCKED:
                self._wait_for_writer(value, detail, deadline)
            elif outcome == core.CONTENDED:
                if not deadline.interval():
                    raise edit_timeout(deadline.timeout)
            elif outcome == core.NEEDS_ROOM:
                self.grow_file(detail, value)
            elif outcome in (core.UNBOUND, core.OUTGROWN):
                self.refresh()
                if outcome == core.OUTGROWN:
                    raise Outgrown()
            else:
                raise self.error(outcome)

    def grow_file(self, file: int, size: int) -> None:
        """`file` is a journal's number, or `ARENA_FILE`."""
        if file == core.ARENA_FILE and self.arena:
            size = self.use_files(self.arena.grow, self.arena_state(), size, self.size())
        else:
            size = self.use_files(files.grow_journal, self.segment.path, file, size)
        self.native.file_grew(file, size)

    def _wait_for_writer(self, operation: int, pid: int, deadline: Deadline) -> None:
        if not (seconds := deadline.interval()):
            cause = "is copying to the same slots" if operation else "and others hold every journal"
            raise TimeoutError(
                f"could not write within {float(deadline.timeout or 0):g} s: process {pid} "
                f"{cause}. If it is paused, resume it or kill it"
            )
        with WaitMarker(self.segment.path, deadline.waited()) as marker:
            marker.post(pid)
            self.native.await_finish(operation, seconds)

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

    def arena_state(self) -> ArenaState:
        return ArenaState._make(self.native.arena())

    def memory(self) -> Memory:
        self.refresh()
        used, *_, reserved = self.arena_state()
        size = self.settings.heap_size or max(reserved, core.BLOCK_UNIT)
        return Memory(memory_of(self.segment.path), used, size)

    def usage(self) -> tuple[int, int, int, int, int]:
        size, written, calls, sampled, version = self.native.usage()
        measured = self._measured
        if measured[0] != version:  # measuring takes a system call for each file
            version = -1 if self._schema is None else version
            measured = self._measured = version, self.memory().files
        return size, written, calls, sampled, measured[1]

    def count_sample(self, transitions: int, calls: int = 1) -> None:
        self.native.count_sample(transitions, calls)


def _check_wanted(
    segment: Segment, settings: Settings, left_out: Collection[str], exclusive: bool, target: str
) -> None:
    if exclusive and not segment.is_new:
        raise FileExistsError(
            errno.EEXIST,
            "a buffer is there already, perhaps another job's; use another name or path, or remove "
            "it with trl-shared rm",
            target,
        )
    stored = vars(files.read_settings(segment.of_kind(BUFFER)))
    wanted = {name: value for name, value in vars(settings).items() if name not in left_out}
    if name := next((name for name, value in wanted.items() if stored[name] != value), None):
        raise ValueError(
            f"the buffer {target!r} has {name}={stored[name]!r}, not {wanted[name]!r}; pass the "
            "same settings, use trl_shared.attach, or to start anew, trl_shared.unlink(name) or "
            "another path"
        )


def _create_persistent_files(create_files: CreateFiles, folder: Path) -> dict[str, Any]:
    record = create_files(folder)
    durability.mark_present(folder)
    return record

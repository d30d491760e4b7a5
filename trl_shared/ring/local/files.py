"""Makes and checks the files of a ring. docs/format.md describes them."""

import contextlib
import errno
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.local import arena
from trl_shared.ring.local.advice import how_to_shrink
from trl_shared.ring.schema import Schema, Settings
from trl_shared.shm.durable import sync_tree
from trl_shared.shm.folder import RECORD, Folder, is_persistent, sweep
from trl_shared.shm.records import check_version, damaged, encode, read_record, write_record
from trl_shared.shm.reserve import reserve
from trl_shared.shm.segment import Segment

_PAGE = 4096
_LIMIT = "limit.json"
_COLUMN_FOLDERS = re.compile("columns-[0-9a-f]{32}")


def create_files(
    kind: str, settings: Settings, limit: Limit | None, defaults: dict[str, Any], folder: Path
) -> dict[str, Any]:
    reserve(folder, {"control": core.CONTROL_BYTES})
    if core.format(os.fsencode(folder)) != core.DONE:
        raise damaged(folder, "the new control file has gone")
    if limit is not None:
        publish_limit(folder, limit)
    record = {"kind": kind, "format": core.FORMAT_VERSION}
    return record | {"settings": asdict(settings), "defaults": defaults}


def read_settings(segment: Segment) -> Settings:
    record = segment.record
    check_version(segment.path, record, core.FORMAT_VERSION)
    try:
        if record["format"] not in (2, core.FORMAT_VERSION) or type(record["defaults"]) is not dict:
            raise ValueError("unknown format")
        return Settings.checked(**record["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(segment.path / RECORD, repr(error)) from None


def publish_limit(segment: Path, limit: Limit) -> None:
    """Makes `limit` the ring's, unless it has one. The first write makes it `NO_LIMIT`."""
    draft = segment / f"limit-{uuid.uuid4().hex}"
    try:
        write_record(draft, asdict(limit))
        with contextlib.suppress(FileExistsError):
            os.link(draft, segment / _LIMIT)
    finally:
        draft.unlink(missing_ok=True)


def read_limit(segment: Path, settings: Settings) -> Limit | None:
    try:
        return Limit.checked(settings, **read_record(segment / _LIMIT))
    except FileNotFoundError:
        return None
    except (TypeError, ValueError) as error:
        raise damaged(segment / _LIMIT, repr(error)) from None


def publish_schema(segment: Path, settings: Settings, schema: Schema, first_rows: int) -> None:
    """Reserves the columns and makes `schema` the ring's, unless another process is first."""
    # Roughly, so that a first batch with no room for its journal fixes no schema (G5).
    first_journal = schema.journal_bytes(first_rows) + _PAGE
    _publish(
        segment, settings, schema, 0, schema.files() | arena.files(settings, schema), first_journal
    )


def publish_growth(
    segment: Path, settings: Settings, schema: Schema, before: Schema, spare: int
) -> None:
    """The same for the version that follows `before`."""
    had = before.files() | arena.files(settings, before)
    needed = schema.files() | arena.files(settings, schema)
    new = {name: size for name, size in needed.items() if name not in had}
    _publish(segment, settings, schema, len(before.columns), new, spare)


def _publish(
    segment: Path, settings: Settings, schema: Schema, known: int, files: dict[str, int], spare: int
) -> None:
    """Nobody waits for anybody. Rivals with the same schema reserve the same files, so that a
    race takes no more memory than its winner needs."""
    record, link = schema.to_record(), _schema_after(segment, known)
    folder = Folder.make(_column_folder(segment, record))
    try:
        _sweep(segment, settings)  # what killed rivals reserved
        reserve(folder.path, files, spare=spare)
        write_record(folder.path / RECORD, record)
        publish_limit(segment, NO_LIMIT)
        if known and is_persistent(segment):  # a power cut must not spoil the flushed rows
            sync_tree(folder.path)
        folder.publish(link)
    except OSError as error:
        if not link.exists():
            if error.errno == errno.ENOSPC:
                error.strerror = f"{error.strerror}{how_to_shrink(schema)}"
            raise
    finally:
        folder.release()
    _sweep(segment, settings)


def _sweep(segment: Path, settings: Settings) -> None:
    # A copy of a ring's files may have lost the hard links that keep these.
    sweep(segment, _COLUMN_FOLDERS, {folder for _, folder in read_schemas(segment, settings)})


def _schema_after(segment: Path, columns: int) -> Path:
    return segment / (f"schema-{columns}.json" if columns else "schema.json")


def read_schemas(
    segment: Path, settings: Settings, known: int = 0
) -> Iterator[tuple[Schema, Path]]:
    """Each version with more than `known` columns, and the folder of the columns that it adds."""
    while True:
        try:
            record = read_record(link := _schema_after(segment, known))
            schema = Schema.from_record(record, settings)
            if len(schema.columns) <= known or bool(schema.late) != bool(known):
                raise ValueError("it does not follow the schema before it")
        except FileNotFoundError:
            return
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(link, repr(error)) from None
        known = len(schema.columns)
        yield schema, _column_folder(segment, record)


def reserve_receipts(segment: Path) -> None:
    reserve(segment, {"receipts": core.RECEIPTS * core.RECEIPT_BYTES})


def grow_journal(segment: Path, journal: int, needed: int) -> int:
    """Returns the journal's new size."""
    size = -(-needed // _PAGE) * _PAGE
    reserve(segment, {f"journal-{journal}": size})
    return size


def _column_folder(segment: Path, record: dict[str, Any]) -> Path:
    # The name doubles as a checksum: an altered schema finds no columns.
    return segment / f"columns-{hashlib.sha256(encode(record)).hexdigest()[:32]}"

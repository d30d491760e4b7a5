"""Makes and checks the files of a ring. docs/format.md describes them."""

import contextlib
import hashlib
import os
import re
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_shared._native import core
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.local import heap
from trl_shared.ring.schema import WORD, Schema, Settings
from trl_shared.shm.folder import RECORD, Folder, sweep
from trl_shared.shm.records import check_version, damaged, encode, read_record, write_record
from trl_shared.shm.reserve import reserve
from trl_shared.shm.segment import Segment

_PAGE = 4096
_SCHEMA = "schema.json"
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
    """Reserves the columns and makes `schema` the ring's, unless another process is first.

    Nobody waits for anybody. Rivals with the same schema reserve the same files, so that a
    race takes no more memory than its winner needs.
    """
    record = schema.to_record()
    folder = Folder.make(_column_folder(segment, record))
    try:
        sweep(segment, _COLUMN_FOLDERS)  # what killed first writers reserved
        # Roughly, so that a first batch with no room for its journal fixes no schema (G5).
        first_journal = min(first_rows, schema.piece_rows()) * (sum(schema.widths) + WORD) + _PAGE
        reserve(folder.path, schema.files() | heap.files(settings, schema), spare=first_journal)
        write_record(folder.path / RECORD, record)
        publish_limit(segment, NO_LIMIT)
        folder.publish(segment / _SCHEMA)
    except OSError:
        if not (segment / _SCHEMA).exists():
            raise
    finally:
        folder.release()
    sweep(segment, _COLUMN_FOLDERS)


def read_schema(segment: Path, settings: Settings) -> tuple[Schema, Path] | None:
    """The schema and the folder of its columns, or None before the first write."""
    try:
        record = read_record(segment / _SCHEMA)
    except FileNotFoundError:
        return None
    try:
        return Schema.from_record(record, settings), _column_folder(segment, record)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(segment / _SCHEMA, repr(error)) from None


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

"""The files of a ring's arena, which `_native/protocol/arena.h` explains."""

import contextlib
import errno
import os
from pathlib import Path
from typing import NamedTuple

from trl_shared._native import core
from trl_shared.ring.schema import WORD, Schema, Settings
from trl_shared.shm.reserve import reserve

BLOCKS, BASES = "arena", "bases"
NO_BUDGET = (1 << 64) - 1

_HUGE_PAGE = 2 << 20
_LONGEST_STEP = 32 << 20
_HINTS_PER_FRAME = 16  # so that few are overwritten while their frames can still be shared


class ArenaState(NamedTuple):
    used: int
    displaced: int
    sweep: int
    reserved: int


def _reach(schema: Schema) -> int:
    """How many rows back a frame is always shared. Their bytes outlive them, so it costs memory."""
    capacity = schema.capacity
    return min(capacity // 2, max(16, min(capacity // 16, 512 + capacity // 64)))


def _hint_count(settings: Settings, schema: Schema) -> int:
    frames = _reach(schema) * schema.lane_count * len(settings.dedup)
    return 1 << max(12, (_HINTS_PER_FRAME * frames).bit_length()) if settings.dedup else 0


def files(settings: Settings, schema: Schema) -> dict[str, int]:
    if not schema.coded:
        return {}
    return {
        "arena-control": core.ARENA_CONTROL_BYTES,
        BLOCKS: core.BLOCK_UNIT,
        BASES: WORD * schema.capacity,
        "hints": WORD * _hint_count(settings, schema),
    }


class Arena:
    """`folder` is that of the first schema that has a coded column."""

    def __init__(self, folder: Path, settings: Settings, schema: Schema) -> None:
        self.folder, self.budget = folder, settings.heap_size or NO_BUDGET
        self._settings, self._schema = settings, schema

    def bind(self, native: core.Core, is_queue: bool) -> int:
        settings, schema = self._settings, self._schema
        reach, late = (
            _reach(schema) * bool(settings.dedup),
            len(schema.columns) - schema.first_count,
        )
        sizes = schema.capacity, self.budget, reach, _hint_count(settings, schema)
        return native.bind_arena(os.fsencode(self.folder), *sizes, is_queue, late)

    def check_fits(self, size: int) -> None:
        if size > self.budget:
            raise ValueError(
                f"this batch's text, frames and compressed values take {size:,} bytes, but "
                f"heap_size is {self.budget:,}; write smaller batches, or use a larger heap_size"
            )

    def grow(self, now: ArenaState, size: int, rows: int) -> int:
        """Returns the file's new size. While `rows` fill the ring, it takes a step ahead of them,
        as each call is slow; but it stays short of what they will need in the end."""
        expected = min(self.budget, rows and now.used * self._schema.capacity // rows) * 7 // 8
        ahead = min(expected, size + min(size // 4, _LONGEST_STEP) + _HUGE_PAGE)
        if (ahead := ahead - ahead % _HUGE_PAGE) > size:
            with contextlib.suppress(OSError):
                return self._reserve(now.reserved, ahead)
        try:
            return self._reserve(now.reserved, size)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                error.strerror = (
                    f"{error.strerror}. Its text, frames and compressed values take memory as they "
                    "come; heap_size= bounds them, by evicting the oldest rows"
                )
            raise

    def _reserve(self, reserved: int, size: int) -> int:
        start = min(reserved, (self.folder / BLOCKS).stat().st_size)
        reserve(self.folder, {BLOCKS: size}, start=start - start % _HUGE_PAGE)
        return size

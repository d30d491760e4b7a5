"""Moves the values of a ring of format 2 from its heap to an arena.

The heap's offsets become the arena's positions, so no row changes, even in a dead writer's journal.
docs/format.md describes the heap's files.
"""

import contextlib
import os
from pathlib import Path

import numpy as np

from trl_shared._native import core
from trl_shared.ring.interface import State
from trl_shared.ring.local import arena
from trl_shared.ring.schema import Schema, Settings
from trl_shared.shm.durable import sync_tree
from trl_shared.shm.records import damaged, open_own
from trl_shared.shm.reserve import reserve

_HEAP = "heap"
_HEAD, _FREED, _ENDS = 0, 2, 8  # its words


def _chunk_bytes(settings: Settings) -> int:
    return min((settings.heap_size or 1 << 30) // 32, 1 << 20)


def move_to_arena(folder: Path, settings: Settings, schema: Schema, native: core.Core) -> None:
    """It can be repeated, until `remove_heap`."""
    with open(open_own(folder / _HEAP, os.O_RDONLY), "rb") as file:
        words, chunk = np.fromfile(file, np.int64), _chunk_bytes(settings)
    if words.size <= _ENDS or not 0 <= int(words[_FREED]) * chunk <= words[_HEAD]:
        raise damaged(folder, "its heap's bounds")
    freed, head, ends = int(words[_FREED]), int(words[_HEAD]), words[_ENDS:]

    reserve(folder, arena.files(settings, schema))
    if arena.Arena(folder, settings, schema).bind(native, False) != core.DONE:
        raise damaged(folder, "its new arena has gone")
    size = native.adopt_arena(freed * chunk, head)
    reserve(folder, {arena.BLOCKS: size})
    native.file_grew(core.ARENA_FILE, size)

    chunks, origin = range(freed, -(-head // chunk)), freed * chunk % core.BLOCK_UNIT
    with open(open_own(folder / arena.BLOCKS, os.O_WRONLY), "wb") as blocks:
        for number in chunks:
            blocks.seek(origin + (number - freed) * chunk)
            with contextlib.suppress(FileNotFoundError):  # its only writer was killed
                blocks.write((folder / f"chunk-{number}").read_bytes()[:chunk])

    # A row points to no chunk before the first whose end is above its ticket.
    state, bases = State._make(native.state()), np.zeros(schema.capacity, np.int64)
    tickets = np.arange(state.floor, state.cursor)
    highest = np.maximum.accumulate(ends[np.arange(freed, chunks.stop) % ends.size])
    firsts = freed + np.searchsorted(highest, tickets, "right")
    bases[tickets % schema.capacity] = np.minimum(firsts * chunk, head)
    with open(open_own(folder / arena.BASES, os.O_WRONLY), "wb") as file:
        file.write(bases.data)
    sync_tree(folder)


def remove_heap(folder: Path) -> None:
    if (folder / _HEAP).exists():
        for path in (*folder.glob("chunk-*"), folder / _HEAP):
            path.unlink(missing_ok=True)

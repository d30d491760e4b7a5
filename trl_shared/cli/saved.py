"""A checkpoint, as `info` and `peek` read it. They take no lock, so no saver waits for them."""

import itertools
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from trl_shared.checkpoint import files
from trl_shared.checkpoint.access import read_checkpoint
from trl_shared.checkpoint.checkpoint import COUNTERS, Checkpoint
from trl_shared.cli import inspection
from trl_shared.cli.contents.source import Rows, Source, Span
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.interface import Counts
from trl_shared.ring.sampler_index import Integers
from trl_shared.ring.scan import ChunkSizer

_T = TypeVar("_T")


def read(path: Path, use: Callable[[Checkpoint], _T]) -> _T:
    if not files.holds_checkpoint(path):
        raise FileNotFoundError(
            f"{str(path)!r} holds no buffer and no whole checkpoint; pass a buffer's path=, or the "
            "path that dumps() was given"
        )
    return read_checkpoint(path, True, None, use)


def summary(path: Path) -> dict[str, Any]:
    return read(path, lambda checkpoint: summary_of(checkpoint, path))


def summary_of(checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    size, written, inserted, taken = (
        sum(getattr(part, field) for part in checkpoint.parts)
        for field in ("rows", "written", "inserted", "taken")
    )
    counts = Counts(0, 0, size, written, 0, 0, inserted, taken)
    counters = {counter: checkpoint.counts.get(name, 0) for name, counter in COUNTERS.items()}
    schema = checkpoint.layout.schema if checkpoint.layout else None
    figures = inspection.figures(
        checkpoint.settings, checkpoint.limit, schema, counts, counters.__getitem__
    )
    del figures["shut_down"]
    rows = path / files.CURRENT if (path / files.CURRENT).exists() else path
    return {
        "kind": "checkpoint",
        "folder": str(path.resolve()),
        "saved": datetime.fromtimestamp(int(rows.stat().st_mtime)).astimezone().isoformat(),
        "bytes": inspection.size_of(rows) or rows.stat().st_size,
        **figures,
    }


class SavedSource(Source):
    """Its tickets count from the oldest row of the first shard."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, parts = checkpoint, checkpoint.parts
        self.schema = checkpoint.layout.schema if checkpoint.layout else None
        self.limit = checkpoint.limit
        ends = itertools.accumulate(part.rows for part in parts)
        self._spans = []
        for part, end in zip(parts, ends, strict=True):
            waiting = max(0, part.inserted - part.taken) if self.limit.queue_size else part.rows
            rows = min(part.rows, waiting)
            self._spans.append(Span(range(end - rows, end), rows >= part.inserted))

    def spans(self) -> list[Span]:
        return self._spans

    def has_priorities(self) -> bool:
        return bool(self._checkpoint.counts.get("prioritized"))

    def read(self, tickets: Integers, columns: Sequence[int], priorities: bool = False) -> Rows:
        layout, blobs = self._checkpoint.layout, Blobs()
        assert layout
        rows, step = (
            Rows.blank(layout.schema, tickets, columns, blobs),
            ChunkSizer(layout.schema).most,
        )
        ends = [*(np.flatnonzero(np.diff(tickets) != 1) + 1).tolist(), tickets.size]
        for first, end in itertools.pairwise([0, *ends]):
            for start in range(first, end, step):
                at = slice(start, stop := min(start + step, end))
                ticket = int(tickets[start])
                values, rows.streams[at], found = self._checkpoint.read_some(
                    columns, ticket, ticket + stop - start
                )
                rows.priorities[at] = found.reshape(stop - start, -1)
                for column, tensor in zip(
                    columns, layout.encode(values, blobs, columns), strict=True
                ):
                    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
                    rows.columns[column][at] = data.reshape(rows.columns[column][at].shape)
        return rows

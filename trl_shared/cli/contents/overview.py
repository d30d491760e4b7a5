"""Gathers what `peek` reports."""

from typing import Any

import numpy as np

from trl_shared.cli.contents.columns import ColumnSummary
from trl_shared.cli.contents.episodes import EpisodeKeys, find_episodes
from trl_shared.cli.contents.numbers import spread
from trl_shared.cli.contents.source import Source
from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.schema import Schema

MOST_ROWS = 4096

_CHUNK_BYTES = 16 << 20
_CHUNK_ROWS = 256  # as the size of text and ragged values is not known before they are read


def overview(source: Source) -> dict[str, Any]:
    if (schema := source.schema) is None:
        return {"rows_read": 0, "columns": [], "episodes": None, "priorities": None, "age": None}
    numbers = columns_by_key(schema)
    summaries = [ColumnSummary(key, n, schema.columns[n]) for key, n in numbers.items()]
    step = max(
        1, min(_CHUNK_BYTES // schema.raw_width, _CHUNK_ROWS if schema.varying else MOST_ROWS)
    )
    spans = [span.tickets for span in source.spans()]
    ages, priorities = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
    for span, tickets in zip(spans, _choose(spans), strict=True):
        for start in range(0, tickets.size, step):
            rows = source.read(tickets[start : start + step], [*numbers.values()], priorities=True)
            for summary in summaries:
                summary.add(rows)
            ages.append((span.stop - 1 - rows.tickets).clip(0))
            priorities.append(rows.priorities.ravel())
    return {
        "rows_read": sum(map(len, ages)),
        "columns": [summary.result() for summary in summaries],
        # A ranked ring's rows are in no order.
        "episodes": None if source.limit.ranking else _episodes(source, schema),
        "priorities": _priorities(source, np.concatenate(priorities)),
        "age": None if source.limit.ranking else spread(np.concatenate(ages)),
    }


def _choose(spans: list[range]) -> list[Any]:
    """The ascending tickets to read in each."""
    total, chosen = sum(map(len, spans)), []
    places = np.sort(np.random.default_rng().choice(total, min(total, MOST_ROWS), replace=False))
    for span in spans:
        chosen.append(places[places < len(span)] + span.start)
        places = places[places >= len(span)] - len(span)
    return chosen


def _priorities(source: Source, found: Any) -> dict[str, Any] | None:
    # A queue keeps its counts of uses in their place.
    if source.limit.queue_size or not (source.has_priorities() or (found != 1).any()):
        return None
    return spread(found)


def _episodes(source: Source, schema: Schema) -> dict[str, Any] | None:
    keys = EpisodeKeys.of(schema)
    spans = [span for span in source.spans() if span.tickets and keys.tell_episodes_apart]
    if not (found := [find_episodes(source, span) for span in spans]):
        return None
    lengths = np.concatenate([each.lengths[each.is_whole] for each in found])
    returns = np.concatenate([each.returns[each.is_whole] for each in found])
    return {
        "count": lengths.size,
        "partial": sum(each.lengths.size for each in found) - lengths.size,
        "steps_read": sum(each.tickets.size for each in found),
        "length": spread(lengths),
        "return": spread(returns) if keys.rewards else None,
    }

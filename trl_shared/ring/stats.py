"""The figures of `stats()`."""

from typing import Any

from trl_shared._native import core
from trl_shared.ring import queues
from trl_shared.ring.interface import Counts, Store
from trl_shared.ring.limits import NO_LIMIT, Limit


def stats(store: Store, prefetched: int = 0) -> dict[str, Any]:
    rows, written, calls, returned, files = store.usage()
    limit = None if store.is_unlimited or store.limit == NO_LIMIT else store.limit
    if limit:  # what it bounds must be of one moment
        counts = store.counts()
        rows, written = counts.size, counts.written
    size, schema = store.transitions(rows), store.schema
    capacity = schema.capacity * schema.lane_count if schema else store.settings.max_size
    found = {
        "size": size,
        "storage_size": size,
        "sampleable_size": size,
        "write_count": written,
        "sample_calls": calls,
        "samples_returned": returned,
        "prefetch_queue_size": prefetched,
        "initialized": True,
        "capacity": capacity,
        "utilization": size / capacity,
        "memory_bytes": files,
    }
    if schema and schema.coded:
        _, found["heap_bytes"], found["heap_size"] = store.memory()
        found["evicted_rows"] = store.count(core.EVICTED)
    if store.has_priorities():
        found["stale_priority_updates"] = store.count(core.STALE_UPDATES)
    if limit:
        found |= _under_limit(store, limit, counts)
    return found


def _under_limit(store: Store, limit: Limit, counts: Counts) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if limit.queue_size:
        found["size"] = found["sampleable_size"] = queues.length(store)
    if limit.uses <= 1 and not store.has_groups():  # so rows are taken in order
        found["samples_returned"] = counts.taken
    if limit.samples_per_insert is not None:
        inserted = store.transitions(counts.inserted)
        found |= {
            "target_samples_per_insert": limit.samples_per_insert,
            "samples_per_insert": counts.taken / inserted if inserted else 0.0,
            "sample_budget": limit.most_taken(inserted) - counts.taken,
            "reserved_samples": 0,
            "sample_wait_count": store.count(core.SAMPLE_WAITS),
        }
    return found

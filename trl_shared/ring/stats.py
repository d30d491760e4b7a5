"""The figures of `stats()`."""

from typing import Any

from trl_shared._native import core
from trl_shared.ring import queues
from trl_shared.ring.interface import Store
from trl_shared.ring.limits import NO_LIMIT


def stats(store: Store, prefetched: int = 0) -> dict[str, Any]:
    if store.schema:
        store.refresh()  # a late column may have brought an arena
    memory = store.memory()
    counts, limit = store.counts(), store.limit or NO_LIMIT
    size, schema = store.transitions(counts.size), store.schema
    capacity = store.transitions(schema.capacity) if schema else store.settings.max_size
    calls, returned = store.count(core.SAMPLE_CALLS), store.count(core.SAMPLED_ROWS)
    sampleable = queues.length(store) if limit.queue_size else size
    is_out_of_order = limit.uses > 1 or store.has_groups()
    found = {
        "size": sampleable,
        "storage_size": size,
        "sampleable_size": sampleable,
        "write_count": counts.written,
        "sample_calls": calls,
        "samples_returned": returned if limit == NO_LIMIT or is_out_of_order else counts.taken,
        "prefetch_queue_size": prefetched,
        "initialized": True,
        "capacity": capacity,
        "utilization": size / capacity,
        "memory_bytes": memory.files,
    }
    if schema and schema.coded:
        found["heap_bytes"], found["heap_size"] = memory.values, memory.room
        found["evicted_rows"] = store.count(core.EVICTED)
    if store.has_priorities():
        found["stale_priority_updates"] = store.count(core.STALE_UPDATES)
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

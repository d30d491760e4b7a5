"""From users' data to an append, in any array library."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from trl_shared.layout import late, priorities
from trl_shared.layout.current import CurrentLayout, LayoutT, warn_of_growth
from trl_shared.layout.forms import AS_STACK, RaggedForm
from trl_shared.layout.layout import LABELS, BatchForm, NewKeys
from trl_shared.layout.priorities import PriorityKey
from trl_shared.ring.blobs import NO_BLOBS, Blobs
from trl_shared.ring.interface import Store
from trl_shared.ring.schema import Schema
from trl_shared.ring.streams import Streams
from trl_shared.ring.waiting import poll_room
from trl_shared.runtime.deadline import Deadline, check_timeout

_Batch = tuple[list[Any], int, Any]  # columns, their number of rows, and any priorities


class Appender(CurrentLayout[LayoutT]):
    """Args:
    labelled: whether rows get an "index", as in a TensorDict buffer.
    """

    def __init__(self, store: Store, labelled: bool = False, form: RaggedForm = AS_STACK) -> None:
        super().__init__(store, form)
        self.labelled = labelled
        self._may_evict = any(ring.settings.heap_size for ring in store.rings)  # until it warns

    def append(
        self,
        data: Any,
        batched: bool,
        time_dim: int,
        timeout: float | None = None,
        streams: Streams | None = None,
        priority_key: PriorityKey | None = None,
        at: int = -1,
    ) -> Any:
        """Returns the slots of the new rows, or the one row's with no dimension."""
        if timeout is not None:
            check_timeout(timeout)
        layout, backend = None if time_dim else self._layout, self.layout_class.backend
        given: int | None = None
        # A TensorDict that is written again still has the labels from its last write or read.
        ignored = LABELS if self.labelled else None
        may_list = type(data) is list and self._only_copies(priority_key)
        if layout and (found := layout.fast_match(data, batched, ignored, may_list)):
            _owners, addresses, count = found
            given, blobs = 0, NO_BLOBS
            if priority_key and layout.column_of(priority_key[0]) is not None:
                given = priorities.as_stored(layout, addresses, count, priority_key)
        if given is None:
            arguments = data, BatchForm(batched, time_dim, self.labelled), priority_key, timeout
            if timeout is None:
                arrays, count, sent = self._columns_of(*arguments)
            else:
                arrays, count, sent = Deadline(timeout).run(self._columns_of, *arguments)
            given, blobs = 0 if sent is None else backend.address(sent), NO_BLOBS
            if count and (current := self.layout_of(arrays)).schema.varying:
                arrays = current.encode(arrays, blobs := Blobs())
            addresses = list(map(backend.address, arrays)) if count else [0] * len(arrays)
        slots, place = backend.new_slots(count if batched else None)
        self.store.append(addresses, count, place, timeout, at, streams, given, blobs)
        if self._may_evict:
            self.warn_of_eviction()
        return slots

    def _only_copies(self, priority_key: PriorityKey | None) -> bool:
        """Whether nothing reads a batch's columns before they are staged."""
        layout, store = self._layout, self.store
        if not (layout and store.is_local) or layout.schema.coded or store.is_ranked:
            return False
        return not priority_key or layout.column_of(priority_key[0]) is None

    def warn_of_eviction(self) -> None:
        if self._may_evict and self.store.has_evicted():
            self._may_evict = False
            warnings.warn(
                "the buffer's text, frames and compressed values have filled its heap_size, so "
                "its oldest rows are evicted and it holds fewer than max_size; to keep them all, "
                "leave heap_size out",
                stacklevel=2,
            )

    def _columns_of(
        self, data: Any, form: BatchForm, priority_key: PriorityKey | None, timeout: float | None
    ) -> _Batch:
        """Defines or grows the schema, if `data` needs that and is good (G5)."""
        if form.batched and _has_no_rows(data, form.time_dim):
            return [], 0, None
        convert = partial(priorities.columns_and_priorities, self.store, data, form, priority_key)
        if self.known_layout is None:
            layout = self.layout_class.infer(data, self.store.settings, form, self.integer_keys)
            if not (batch := self._first_batch(layout, convert))[1]:
                return batch
            self.check_form(layout)
            warn_of_growth(layout, layout.schema.first_count)
            self.store.define(layout.schema, batch[1])
            if (own := self.layout).schema == layout.schema:  # unless another process was quicker
                own.ignored |= layout.ignored
                own.splitter = layout.splitter
                return batch

        def before_growth(schema: Schema, batch: _Batch) -> int:
            poll_room(self.store, batch[1], Deadline(timeout))
            return schema.journal_bytes(batch[1])

        source = partial(late.Rows, data, form, self.store.settings.ndim)
        return self.fitting(convert, source, before_growth)

    def _first_batch(self, layout: LayoutT, convert: Callable[[LayoutT], _Batch]) -> _Batch:
        try:
            return convert(layout)
        except NewKeys as error:  # in a later row of a list
            if not self.drops(layout, error):
                raise
        return convert(layout)


def _has_no_rows(data: Any, time_dim: int) -> bool:
    """Such a batch may have no keys either."""
    if isinstance(data, list | deque):
        return not data
    shape = getattr(data, "batch_size", ())
    return len(shape) > time_dim and not shape[time_dim]

"""Keeps a handle's layout in step with a schema that any process may grow."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from trl_shared.layout import late
from trl_shared.layout.forms import PADDED, RaggedForm, check_room_for_lengths
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.layout import SCHEMA_ERRORS, BatchForm, Layout, NewKeys
from trl_shared.ring.errors import NoRows, Outgrown
from trl_shared.ring.interface import Store
from trl_shared.ring.schema import ERROR, IGNORE, Schema

_T = TypeVar("_T")
LayoutT = TypeVar("LayoutT", bound=Layout)


class CurrentLayout(Generic[LayoutT]):
    """The part of a handle that moves no rows.

    Another thread may replace the layout at any time. Columns keep their numbers, and `layout_of`
    gives the layout that some tensors belong to.
    """

    layout_class: type[LayoutT]

    def __init__(self, store: Store, form: RaggedForm) -> None:
        self.store, self.form = store, form
        self.integer_keys: set[Key] = set()  # as `Inference` takes them
        self._layout: LayoutT | None = None
        self._templates: dict[Any, Any] = {}  # by batch size, and any chosen keys

    @property
    def known_layout(self) -> LayoutT | None:
        """None until some process has written."""
        if self._layout is None and (schema := self.store.schema):
            layout = self._layout_from(schema)
            self._layout = self._layout or layout  # another thread's may be later
        return self._layout

    @property
    def layout(self) -> LayoutT:
        if layout := self._layout or self.known_layout:
            return layout
        raise NoRows("Cannot get elements out of a non-initialized storage: write a row first.")

    def _layout_from(self, schema: Schema) -> LayoutT:
        try:
            return self.layout_class(schema, self.store.settings)
        except SCHEMA_ERRORS as error:
            raise self.store.damaged(f"its schema: {error!r}") from None

    def refresh(self) -> LayoutT:
        """The layout with every late column so far."""
        _ = self.layout  # refuses a buffer with no first write
        self.store.refresh()
        schema = self.store.require_schema()
        while len(schema.columns) > len((old := self.layout).leaves):
            (new := self._layout_from(schema)).ignored = old.ignored
            if self._layout is old:  # or else another thread's is in, which may be earlier
                self._layout, self._templates = new, {}
        return old

    def retry_if_outgrown(self, attempt: Callable[[], _T]) -> _T:
        while True:
            try:
                return attempt()
            except Outgrown:
                self.refresh()

    def layout_of(self, tensors: list[Any]) -> LayoutT:
        layout = self._layout or self.layout
        if len(tensors) == len(layout.leaves):
            return layout
        return self._layout_from(self.store.schema_for(len(tensors)))

    def layout_for(self, data: Any, form: BatchForm) -> LayoutT:
        """The buffer's layout, or the one that `data` would give it."""
        settings = self.store.settings
        return self.known_layout or self.layout_class.infer(data, settings, form, self.integer_keys)

    def fitting(
        self,
        convert: Callable[[LayoutT], _T],
        source: Callable[[], late.Source],
        before_growth: Callable[[Schema, _T], int],
    ) -> _T:
        """`convert` of the store's layout, after adding the late columns that the data needs.

        They are added only once `convert` has accepted the data for them (G5). `before_growth` may
        refuse too, and returns the bytes that the write will stage.
        """
        while True:
            layout = self._layout or self.layout
            try:
                return convert(layout)
            except (NewKeys, TypeError) as error:
                if self.refresh() is not layout or self.drops(layout, error):
                    continue
                if (wider := layout.grown_for(source(), self.integer_keys)) is layout:
                    raise
            self.store.check_writable()
            self.check_form(wider)
            staged = before_growth(wider.schema, convert(wider))
            warn_of_growth(wider, len(layout.leaves))
            try:
                self.store.grow(wider.schema, staged)
            except ValueError:  # another process has given a key another form
                if self.refresh() is layout:
                    raise
            if self.refresh() is layout:
                raise ValueError("the shards have different keys; write the same rows to all")

    def check_form(self, layout: LayoutT) -> None:
        """G5: a write must not make the rows unreadable to its own handle."""
        if self.form.kind == PADDED:
            check_room_for_lengths(layout.root)

    def drops(self, layout: LayoutT, error: Exception) -> bool:
        """Whether the layout will now ignore the keys that it refused."""
        if not isinstance(error, NewKeys):
            return False
        if self.store.settings.new_keys == ERROR:
            raise KeyError(*error.args) from None
        if is_dropped := self.store.settings.new_keys == IGNORE:
            warnings.warn(
                f'{_listed(error.keys)} will be dropped, as new_keys="ignore"', stacklevel=2
            )
            layout.ignored.update(error.keys)
        return is_dropped


def warn_of_growth(layout: Layout, known: int) -> None:
    """Before the change, as a warning may be an error (G5)."""
    floats = [column for column in layout.schema.widened.values() if column >= known]
    old = {leaf.key for leaf in layout.leaves[:known]}
    if new := list(dict.fromkeys(leaf.key for leaf in layout.leaves if leaf.key not in old)):
        warnings.warn(
            f"adding {_listed(new)}, which the buffer's first write lacked; rows written without "
            'it read as zeros. To refuse new keys, make the buffer with new_keys="error"',
            stacklevel=2,
        )
    if floats:
        warnings.warn(
            f"{_listed([layout.leaves[column].key for column in floats])} began with integers, and "
            "is float32 from now on, which rounds those above 2**24; choose its dtype with dtypes=",
            stacklevel=2,
        )


def _listed(keys: Any) -> str:
    more = f" and {len(keys) - 8:,} more" if len(keys) > 8 else ""
    return ", ".join(map(describe, keys[:8])) + more

"""The forms in which a read gives ragged columns."""

import functools
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from trl_shared.layout import tree
from trl_shared.layout.keys import Key, as_key, describe
from trl_shared.layout.values import casts
from trl_shared.layout.values.backend import Backend
from trl_shared.layout.values.ragged import VARIES, Gatherer, Ragged

STACK, PADDED, JAGGED = "stack", "padded", "jagged"
LENGTHS = "lengths"


class RaggedForm(NamedTuple):
    kind: str = STACK
    is_left: bool = False
    value: Any = 0
    values: tuple[tuple[Key, Any], ...] = ()  # for these keys, and those under them

    @classmethod
    def checked(cls, ragged_as: Any, side: Any, value: Any) -> "RaggedForm":
        if ragged_as not in (STACK, PADDED, JAGGED):
            raise ValueError(f'ragged_as must be "stack", "padded" or "jagged", not {ragged_as!r}')
        if side not in ("left", "right"):
            raise ValueError(f'padding_side must be "left" or "right", not {side!r}')
        given = value.items() if isinstance(value, Mapping) else [((), value)]
        values = {as_key(key) or (): _number(number) for key, number in given}
        return cls(ragged_as, side == "left", values.pop((), 0), tuple(sorted(values.items())))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def padding(self, backend: Backend, key: Key, dtype: Any) -> Any:
        own = [value for outer, value in self.values if key[: len(outer)] == outer]
        # A token's id is meant for the tokens. In a mask it would mark the padding as real.
        is_meant = own or casts.kind_of(dtype) != casts.BOOL or self.value == 1
        return _padding(backend, own[-1] if own else self.value if is_meant else False, dtype, key)


AS_STACK, AS_PADDED = RaggedForm(), RaggedForm(PADDED)


def _number(value: Any) -> Any:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Number):
        raise TypeError(f"padding_value must be a number, or a dict of them by key, not {value!r}")
    return number


def _padding(backend: Backend, value: Any, dtype: Any, key: Key) -> Any:
    try:
        array = backend.narrowed(backend.as_array(value, key), dtype)
        return backend.conform(array, dtype, (), key, ())
    except (TypeError, ValueError):
        raise ValueError(
            f"{describe(key)} is {dtype}, which cannot be padded with {value!r}; pass "
            "padding_value as a dict by key"
        ) from None


def as_padded(backend: Backend, values: Ragged, key: Key, form: RaggedForm) -> tuple[Any, Any]:
    """And the lengths."""
    gatherer, (dtype, usual) = Gatherer(backend, values), values.kind
    padded = gatherer.padded(form.is_left, form.padding(backend, key, dtype))
    # The first write may have had one shape only, and so may these rows.
    is_unusual = any(gatherer.largest) and tuple(gatherer.largest[1:]) != usual[1:]
    if len(usual) == 1 or gatherer.differing > 1 or is_unusual or VARIES in usual[1:]:
        return padded, gatherer.shapes
    return padded, backend.from_numpy(backend.to_numpy(gatherer.shapes)[..., 0].copy())


def check_room_for_lengths(root: tree.Node) -> None:
    if root.is_ragged and LENGTHS in getattr(root, "children", ()):
        raise ValueError(
            f'with ragged_as="padded" the buffer itself sets "{LENGTHS}", so the rows cannot have '
            "that key; rename it. To write a padded sample back, cut its padding off"
        )

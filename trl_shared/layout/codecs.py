"""Chooses the columns that are compressed, and those whose frames rows share."""

import difflib
import math
import warnings
from dataclasses import replace
from itertools import chain, starmap

from trl_shared.layout.keys import describe
from trl_shared.ring.growth import keys_of
from trl_shared.ring.schema import (
    ADD,
    EXTENT_BYTES,
    FRAMES,
    LZ4,
    LZ4_FRAMES,
    VARYING,
    Column,
    Name,
    Schema,
    Settings,
    name_of_key,
    twins_of,
)

_EXAMPLES = {"compress": "['pixels', ('next', 'pixels')]", "dedup": "{'pixels': -3}"}


def with_codecs(schema: Schema, settings: Settings, checks: bool = True) -> Schema:
    """The same rows, with the codecs that `settings` asks for, and no others."""
    names, widened = list(map(name_of_key, keys_of(schema))), {*chain(*schema.widened.items())}
    dims = {twin: dim for name, dim in settings.dedup for twin in twins_of(name)}
    dims |= settings.dedup
    if checks:
        for wanted in settings.compress:
            _check_present("compress", [wanted], names, settings.compress, settings)
        for wanted, _ in settings.dedup:
            _check_present("dedup", twins_of(wanted), names, tuple(dims), settings)

    def coded(number: int, column: Column) -> Column:
        if column.codec in VARYING or number in widened:
            return column
        name, shape = names[number], column.shape[len(schema.lanes) :]
        is_compressed = any(
            _is_under(twin, wanted)
            for twin in _sharers_with(name, settings)
            for wanted in settings.compress
        )
        codec, dim = LZ4 * is_compressed, None
        if outer := max((key for key in dims if _is_under(name, key)), key=len, default=None):
            stack_dim = _stack_dim(dims[outer], shape, name, name == outer)
            frames = 1 if stack_dim is None else shape[stack_dim]
            # A smaller frame would take less room than the extent that points to it.
            if column.itemsize * math.prod(shape) > EXTENT_BYTES * frames:
                codec, dim = LZ4_FRAMES if is_compressed else FRAMES, stack_dim
        return replace(column, codec=codec, stack_dim=dim, may_widen=column.may_widen and not codec)

    return replace(schema, columns=tuple(starmap(coded, enumerate(schema.columns))))


def _is_under(name: Name, outer: Name) -> bool:
    return name[: len(outer)] == outer


def _sharers_with(name: Name, settings: Settings) -> list[Name]:
    """Columns share frames only if all or none of them are compressed."""
    found = [name]
    for twins in (twins_of(key) for key, _ in settings.dedup):
        for own in twins:
            if _is_under(name, own):
                found += [(*twin, *name[len(own) :]) for twin in twins]
    return found


def _stack_dim(dim: int | None, shape: tuple[int, ...], name: Name, is_named: bool) -> int | None:
    """Under a key that is named, an array with fewer dimensions is one frame."""
    if dim is not None and -len(shape) <= dim < len(shape):
        return dim % len(shape)
    if dim is not None and is_named:
        raise ValueError(
            f"dedup= stacks the frames of {describe(name)} along dimension {dim}, but one step of "
            f"it has the shape {shape}; name one of those dimensions, or list the key with none"
        )
    return None


def _check_present(
    setting: str, wanted: list[Name], names: list[Name], named: tuple[Name, ...], settings: Settings
) -> None:
    """A key may come later, unless it looks like a misspelling of one that is there."""
    if any(_is_under(name, key) for name in names for key in wanted):
        return
    *outer, last = wanted[0]
    siblings = {name[len(outer)] for name in names if list(name[:-1][: len(outer)]) == outer}
    others = {name for name in siblings if (*outer, name) not in named}
    message = (
        f"{setting}= names a key that the rows lack ({describe(wanted[0])}); name keys of the "
        f"data, as in {setting}={_EXAMPLES[setting]}"
    )
    if settings.new_keys != ADD:
        raise KeyError(message)
    if difflib.get_close_matches(last, others, cutoff=0.8):
        warnings.warn(message, stacklevel=2)

"""A contact sheet: one episode's frames, side by side in one picture."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trl_shared.cli.contents.episodes import find_episodes
from trl_shared.cli.contents.numbers import as_numbers
from trl_shared.cli.contents.source import Source
from trl_shared.layout.keys import Key
from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.schema import VARYING, Column, Schema

try:
    from PIL import Image
except ModuleNotFoundError:
    raise ImportError('--image needs an extra; pip install "trl-shared[image]"') from None

_MOST_FRAMES, _PER_LINE = 64, 8
_LEAST_SIDE = 5  # of a frame; a shorter dimension holds channels or a stack
_SMALL_TILE, _LARGE_TILE, _GAP = 32, 256, 2  # in pixels
_MOST_CHANNELS = 16  # of a stack whose channels come last
_ATTEMPTS = 10


def check_path(path: str) -> None:
    if Image.registered_extensions().get(Path(path).suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{path!r} does not end as a picture's name does; use .png or .jpg")


def write_sheet(source: Source, path: str) -> dict[str, Any]:
    """A long episode is thinned out evenly. Returns what the sheet shows."""
    if source.schema is None or not any(span.tickets for span in source.spans()):
        raise ValueError("this buffer has no rows, and so no frames; leave --image out")
    key, number = _column_of_frames(source.schema)
    column, lanes = source.schema.columns[number], source.schema.lanes
    for _ in range(_ATTEMPTS):
        episodes = find_episodes(source, max(source.spans(), key=lambda span: len(span.tickets)))
        if not episodes.lengths.size:
            continue
        steps, lane = episodes.steps_of_newest()
        tickets = steps[np.linspace(0, steps.size - 1, min(steps.size, _MOST_FRAMES)).astype(int)]
        rows = source.read(tickets, [number])
        if np.array_equal(rows.tickets, tickets):
            values = as_numbers(rows.columns[number], column.dtype)
            values = values.reshape(tickets.size, -1, *column.shape[len(lanes) :])[:, lane]
            _tiled(_as_bytes(_pictures(values, column))).save(path)
            return {"file": path, "key": key, "frames": tickets.size, "steps": steps.size}
    raise TimeoutError(
        "writers kept replacing the episode before its frames were read; try again, or peek at a "
        "checkpoint from trl-shared save"
    )


def _column_of_frames(schema: Schema) -> tuple[Key, int]:
    """Of those that could be pictures, the likeliest."""
    found = []
    for key, number in columns_by_key(schema).items():
        column = schema.columns[number]
        is_known = as_numbers(np.empty(0, np.uint8), column.dtype) is not None
        sides = [side for side in column.shape[len(schema.lanes) :] if side >= _LEAST_SIDE]
        if is_known and column.width and column.codec not in VARYING and len(sides) >= 2:
            name = str(key)
            rank = "next" in name, "pixels" not in name, column.dtype != "uint8", -column.width
            found.append((rank, number, key))
    if not found:
        raise ValueError(
            f"no key holds frames, which have a fixed height and width of at least {_LEAST_SIDE}; "
            "leave --image out"
        )
    _, number, key = min(found)
    return key, number


def _pictures(steps: Any, column: Column) -> Any:
    """One for each step: grey, or RGB with its channels last. Of a stack, the newest frame."""
    if column.stack_dim is not None and steps.shape[1 + column.stack_dim] < _LEAST_SIDE:
        steps = steps.take(-1, 1 + column.stack_dim)
    steps = steps.reshape(len(steps), *(side for side in steps.shape[1:] if side > 1))
    if steps.ndim == 3:
        return steps
    if steps.shape[-1] >= _LEAST_SIDE and not steps.shape[-1] <= _MOST_CHANNELS < steps.shape[-3]:
        steps = np.moveaxis(steps, -3, -1)
    steps = steps.reshape(len(steps), -1, *steps.shape[-3:])[:, -1]
    if steps.shape[-1] == 4 and _is_alpha(steps[..., 3]):
        return steps[..., :3]
    return steps[..., -1] if steps.shape[-1] % 3 else steps[..., -3:]


def _is_alpha(channel: Any) -> bool:
    """Four channels are RGBA if the last is opaque, and otherwise a stack of grey frames."""
    return bool((channel == (255 if channel.dtype == np.uint8 else 1)).all())


def _as_bytes(frames: Any) -> Any:
    """Values from 0 to 1 keep their brightness, and any others are stretched to fit."""
    if frames.dtype == np.uint8:
        return frames
    finite = (frames := frames.astype(np.float32))[np.isfinite(frames)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    scaled = np.nan_to_num((frames - low) / (high - low)).clip(0, 1)
    return (255 * scaled).round().astype(np.uint8)


def _tiled(frames: Any) -> Image.Image:
    zoom = max(1, _SMALL_TILE // max(frames.shape[1:3]))
    tiles = [Image.fromarray(frame) for frame in frames.repeat(zoom, 1).repeat(zoom, 2)]
    for tile in tiles:
        tile.thumbnail((_LARGE_TILE, _LARGE_TILE))
    width, height = (side + _GAP for side in tiles[0].size)
    across, down = min(len(tiles), _PER_LINE), math.ceil(len(tiles) / _PER_LINE)
    sheet = Image.new("RGB", (across * width - _GAP, down * height - _GAP), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % across * width, number // across * height))
    return sheet

"""Reads what a stock TorchRL buffer saved. Its pickled parts are never opened (G9)."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from trl_shared.checkpoint.checkpoint import Checkpoint, Part
from trl_shared.checkpoint.files import STOCK_MANIFEST, FolderFiles
from trl_shared.checkpoint.handle_record import EXPONENTS
from trl_shared.checkpoint.memmap_folder import load_memmap
from trl_shared.layout.layout import BatchForm
from trl_shared.ring.limits import UNBOUNDED
from trl_shared.ring.schema import MAX_PRIORITY, Settings
from trl_shared.rows.layout import TensorLayout
from trl_shared.runtime.arguments import real_number, whole_number

_SINGLE = "_-single-tensor-_"


@dataclass
class _Stock(Checkpoint):
    data: Any = None
    form: BatchForm = field(default_factory=BatchForm)
    masses: Callable[[Any], Any] | None = None  # of the cells given, in the sum tree

    def read(self, start: int, stop: int) -> tuple[list[Any], Any, Any]:
        assert self.layout
        (part,), lanes = self.parts, self.layout.lane_count
        slots = np.arange(part.first + start, part.first + stop) % part.capacity
        tensors = self.layout.columns_of(_rows(self.data, torch.from_numpy(slots)), self.form)[0]
        priorities = np.full(slots.size * lanes, self.maximum)
        if self.masses and (exponents := self.handle["exponents"])[0]:
            masses = self.masses((slots[:, None] * lanes + np.arange(lanes)).ravel())
            priorities = np.nan_to_num(np.asarray(masses) ** (1 / exponents[0]) - exponents[2])
        return tensors, np.ones_like(slots), priorities.clip(0, MAX_PRIORITY).astype(np.float32)


def open_folder(files: FolderFiles, labelled: bool) -> Checkpoint:
    root = files.folder.parent
    try:
        record = _json(files.folder / STOCK_MANIFEST)
        data = None
        if record["len"]:
            data = _pytree(files, record) if record["is_pytree"] else load_memmap(files.folder)
        buffer, writer = _json(root / "buffer_metadata.json"), _json(root / "writer/metadata.json")
        source = _source(data, record["len"], labelled, buffer, writer)
        if (root / "sampler/sampler_metadata.json").exists():
            masses = np.memmap(root / "sampler/sumtree.memmap", np.float64, "r")
            if masses.size < record["len"]:
                raise ValueError("its priorities are cut short")
            _add_priorities(source, _json(root / "sampler/sampler_metadata.json"), masses.take)
        elif (drop_last := root / "sampler/drop_last.memmap").exists():
            keywords = {"drop_last": any(drop_last.read_bytes())}
            source.handle["sampler_settings"] = {
                "kind": "without replacement",
                "keywords": keywords,
            }
        if (root / "rng_state").exists():
            source.handle["rng"] = load_memmap(root / "rng_state")["rng_state"].clone()
        if (root / "transform.t").exists():
            source.handle["transform"] = (root / "transform.t").read_bytes()
    except (AttributeError, FileNotFoundError, KeyError, RuntimeError, TypeError, ValueError) as e:
        raise files.damaged(f"as TorchRL's: {e!r}") from None
    return source


def open_state_dict(state: dict[str, Any], labelled: bool) -> Checkpoint:
    data, size = state["_storage"]["_storage"], state["_storage"]["_len"]
    if size and not isinstance(data, torch.Tensor):
        data = TensorDict().load_state_dict(data, strict=False)
    buffer, writer = (
        {key.lstrip("_"): value for key, value in part.items()}
        for part in (state, state["_writer"])
    )
    source = _source(data, size, labelled, buffer, writer)
    source.handle |= {"rng": (state.get("_rng") or [None])[0], "transform": state["_transforms"]}
    if "_sum_tree" in (sampler := state["_sampler"]):
        _add_priorities(source, sampler, sampler["_sum_tree"].__getitem__)
    return source


def _source(data: Any, size: int, labelled: bool, buffer: Any, writer: Any) -> _Stock:
    if buffer.get("consume_after_n_samples"):
        raise NotImplementedError(
            "a stock buffer that consumes its rows cannot be loaded, as they would come out again; "
            "load it with TorchRL, and move the rows with sample() and extend()"
        )
    calls, sampled = (_count(buffer.get(key, 0)) for key in ("sample_calls", "sampled_items"))
    source = _Stock(Settings(1), None, [], counts={"sample_calls": calls, "sampled_rows": sampled})
    source.handle = {"batch_size": buffer.get("batch_size")}
    if not _count(size):
        return source
    shape, cursor = _shape_of(data), _count(writer["cursor"])
    # Its length counts transitions, and its cursor rows. That alone tells its ndim.
    fits = (
        (ndim, rows)
        for ndim in range(1, len(shape) + 1)
        for rows in (cursor, shape[0])
        if rows <= shape[0] and rows * math.prod(shape[1:ndim]) == size
    )
    ndim, rows = next(fits, (0, 0))
    if not rows:
        raise ValueError(f"its length, {size}, fits neither its cursor nor its shape")
    source.settings = Settings.checked(math.prod(shape[:ndim]), ndim)
    source.data, source.form = data, BatchForm(labelled=labelled and isinstance(data, TensorDict))
    source.layout = TensorLayout.infer(_rows(data, slice(1)), source.settings, source.form)
    written = max(rows, _count(writer.get("write_count") or 0))
    source.parts = [Part(rows, cursor * (rows == shape[0]), shape[0], written, written, sampled)]
    return source


def _add_priorities(source: _Stock, sampler: Any, masses: Callable[[Any], Any]) -> None:
    source.handle["exponents"] = [
        real_number(key, sampler[key], 0, MAX_PRIORITY) for key in EXPONENTS
    ]
    largest = sampler["_max_priority"][0]
    source.maximum = 1.0 if largest is None else real_number("a priority", largest, 0, MAX_PRIORITY)
    source.masses, source.counts["prioritized"] = masses, 1


def _pytree(files: FolderFiles, record: dict[str, Any]) -> Any:
    """Its lists come back as dicts, as it does not say which were lists."""
    data = {}
    for path, leaf in record["metadata"].items():
        dtype, name = vars(torch)[leaf["dtype"].removeprefix("torch.")], path.replace(".", "/")
        if files.size(f"{name}.memmap") != (size := math.prod(leaf["shape"])) * dtype.itemsize:
            raise ValueError(f"{name}.memmap is cut short")
        tensor = torch.from_file(f"{files.folder}/{name}.memmap", False, size, dtype=dtype)
        data[tuple(path.split("."))] = tensor.view(leaf["shape"])
    return data.get((_SINGLE,), data)


def _rows(data: Any, index: Any) -> Any:
    return {key: v[index] for key, v in data.items()} if type(data) is dict else data[index]


def _shape_of(data: Any) -> Any:
    return (next(iter(data.values())) if type(data) is dict else data).shape


def _count(value: Any) -> int:
    return whole_number("a count", value, 0, UNBOUNDED >> 2)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())

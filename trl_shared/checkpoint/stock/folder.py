"""Opens what a stock buffer's or storage's `dumps` wrote."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_shared.checkpoint import stock_marks
from trl_shared.checkpoint.files import CURRENT, FolderFiles
from trl_shared.checkpoint.memmap_folder import MALFORMED, load_memmap, read_json
from trl_shared.checkpoint.stock import compact, compressed, sampling
from trl_shared.checkpoint.stock.h5 import open_h5
from trl_shared.checkpoint.stock.hints import NO_HINTS, Hints
from trl_shared.checkpoint.stock.pytree import open_pytree
from trl_shared.checkpoint.stock.source import Record, Saved, Stock, source_of
from trl_shared.checkpoint.stock.stored import Stored, Tensors, Unsupported, ensemble_error, no_rows


def open_folder(files: FolderFiles, labelled: bool, hints: Hints) -> Stock:
    with _reporting_damage(files):
        saved = _saved(files.folder, hints)
        source = source_of(saved, labelled, hints)
        if saved.buffer:
            _add_sampler(source, saved, files.folder.with_name("sampler"))
            if (rng := files.folder.with_name("rng_state")).exists():
                state = np.fromfile(rng / "rng_state.memmap", np.uint8)
                sampling.add_generator(source, torch.from_numpy(state))
            if (transform := files.folder.with_name("transform.t")).exists():
                source.handle["transform"] = transform.read_bytes()
    return source


def rows_in(files: FolderFiles) -> Any:
    with _reporting_damage(files):
        return source_of(_saved(files.folder, NO_HINTS), False, NO_HINTS).as_data()


@contextlib.contextmanager
def _reporting_damage(files: FolderFiles) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except (*MALFORMED, FileNotFoundError) as error:
        raise files.damaged(f"as TorchRL's: {error!r}") from None


def _saved(folder: Path, hints: Hints) -> Saved:
    stored, root = _stored(folder, hints), folder.parent
    record, writer = root / stock_marks.BUFFER_RECORD, root / "writer"
    if folder.name != CURRENT or not (record.exists() or writer.exists()):
        return Saved(stored, {}, {}, {})
    buffer, consumer = read_json(record), root / "sampler/consuming_sampler.pt"
    return Saved(
        stored,
        buffer,
        read_json(writer / "metadata.json") if writer.exists() else {},
        _load_plain(consumer) if buffer.get("consume_after_n_samples") or consumer.exists() else {},
    )


def _stored(path: Path, hints: Hints) -> Stored:
    if stock_marks.is_ensemble(path):
        raise ensemble_error()
    mark = _latest(stock_marks.marks_in(path), hints)
    if mark.name == stock_marks.COMPRESSED:
        return compressed.from_folder(path)
    if mark.name != stock_marks.TENSORS:
        return open_h5(mark, hints)
    record = read_json(mark)
    if not (length := record["len"]):
        return no_rows()
    if record["is_pytree"]:
        return Tensors(open_pytree(path, record["metadata"], hints), length)
    if compact.SHAPE in read_json(path / "meta.json"):
        return compact.open_compact(path, length, hints)
    return Tensors(load_memmap(path), length)


def _latest(marks: list[Path], hints: Hints) -> Path:
    """A checkpointer leaves in place what one of another kind saved before it."""
    h5 = [m for m in marks if m.name not in (stock_marks.TENSORS, stock_marks.COMPRESSED)]
    wanted = [mark for mark in h5 if mark.name == hints.h5_file] or h5
    if len(wanted) > 1:
        raise Unsupported(
            f"this folder holds several checkpoints, {[mark.name for mark in h5]}; pass the path "
            "of one, or name it in checkpointer=H5StorageCheckpointer(checkpoint_file=...)"
        )
    return max(wanted + [m for m in marks if m not in h5], key=lambda m: m.stat().st_mtime_ns)


def _load_plain(file: Path) -> Record:
    """Tensors and plain values alone (G9)."""
    try:
        return dict(torch.load(file, "cpu", weights_only=True))
    except Exception:  # its unpickler raises whatever it meets
        raise ValueError(f"{file.name}, which tells the consumed rows, cannot be read") from None


def _add_sampler(source: Stock, saved: Saved, folder: Path) -> None:
    if saved.consumer:
        return
    if (record := folder / "sampler_metadata.json").exists():
        masses = np.memmap(folder / "sumtree.memmap", np.float64, "r")
        if masses.size < saved.stored.length:
            raise ValueError("its priorities are cut short")
        sampling.add_priorities(source, read_json(record), lambda at: masses.take(at, mode="clip"))
    elif (drop_last := folder / "drop_last.memmap").exists():
        keywords = {"drop_last": any(drop_last.read_bytes())}
        source.handle["sampler_settings"] = {"kind": "without replacement", "keywords": keywords}
    elif folder.exists():
        sampling.leave_out()

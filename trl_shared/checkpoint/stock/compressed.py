"""Reads the rows of a `CompressedListStorage` that has TorchRL's default codec."""

import importlib
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from trl_shared.checkpoint.memmap_folder import dtype_named, read_json
from trl_shared.checkpoint.stock.stored import USE_TORCHRL, Listed, Unsupported
from trl_shared.checkpoint.stock_marks import COMPRESSED
from trl_shared.rows.tensordict_private import file_name_of

_ZLIB_HEADERS = b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"
_ZSTD_HEADER = b"\x28\xb5\x2f\xfd"


def from_folder(folder: Path) -> Listed:
    def decode(item: tuple[int, dict[str, Any]]) -> Any:
        files = folder / "compressed_data" / str(int(item[0]))
        return _row(item[1], lambda key: (files / f"{file_name_of(key)}.memmap").read_bytes())

    records = read_json(folder / "metadata.json", _from_json)
    items = zip(read_json(folder / COMPRESSED), records, strict=True)
    return Listed([item for item in items if item[0] is not None], decode)


def from_state_dict(state: dict[str, Any]) -> Listed:
    def decode(item: tuple[Any, dict[str, Any]]) -> Any:
        fields = item[0] if isinstance(item[0], dict) else {"data": item[0]}
        return _row(item[1], lambda key: _bytes_of(fields[key]))

    items = zip(state["_storage"], state["_metadata"], strict=True)
    return Listed([item for item in items if item[0] is not None], decode)


def _row(record: dict[str, Any], read: Callable[[str], bytes], key: str = "data") -> Any:
    if record["type"] == "tensordict":
        return TensorDict({key: _row(field, read, key) for key, field in record["fields"].items()})
    if record["type"] != "tensor":
        return record["value"]
    dtype, shape = record["dtype"], record["shape"]
    size, packed = math.prod(shape) * dtype.itemsize, read(key)
    decompressor = _decompressor(packed)
    try:
        data = decompressor.decompress(packed, size + 1)
    except Exception as error:  # each codec has a class of its own
        raise ValueError(f"{key!r} cannot be decompressed: {error}") from None
    if len(data) != size or not decompressor.eof:
        raise ValueError(f"{key!r} does not decompress to its shape")
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def _decompressor(data: bytes) -> Any:
    """TorchRL's default is zlib, and Zstandard from Python 3.14 on."""
    if data.startswith(_ZLIB_HEADERS) or len(data) < len(_ZSTD_HEADER):
        return zlib.decompressobj()
    if not data.startswith(_ZSTD_HEADER):
        raise Unsupported(
            f"this checkpoint's rows are not in TorchRL's default codec, so they need its "
            f"storage's decompression_fn; {USE_TORCHRL}"
        )
    try:
        return importlib.import_module("compression.zstd").ZstdDecompressor()
    except ImportError:
        raise Unsupported(
            "this checkpoint's rows are compressed with Zstandard; load it on Python 3.14 or later"
        ) from None


def _bytes_of(packed: Any) -> bytes:
    return packed.cpu().numpy().tobytes() if isinstance(packed, Tensor) else bytes(packed)


def _from_json(record: dict[str, Any]) -> Any:
    match record.get("__type__"):
        case None:
            return record
        case "torch.dtype":
            return dtype_named(record["value"])
        case "torch.Tensor":
            return torch.tensor(record["value"], device="cpu")
        case "NonTensorData":
            return NonTensorData(record["value"])
    return record["value"]

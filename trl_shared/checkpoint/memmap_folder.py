"""Opens a folder that `TensorDict.memmap` wrote, running no code from it (G9)."""

import errno
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, is_tensorclass

from trl_shared.layout.keys import describe
from trl_shared.rows.backend import TORCH
from trl_shared.rows.tensordict_private import file_name_of, tensorclass_parts

# What reading a corrupt record, or acting on it, can raise.
MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def load_memmap(folder: Path) -> Any:
    """Its files cannot be changed through the result."""
    if not (folder / "meta.json").is_file():
        message = "this is no dataset or TensorDict memmap folder; check the path, or create it"
        raise FileNotFoundError(errno.ENOENT, message, str(folder))
    try:
        data = TensorDict.load_memmap(folder, mode="r", allow_pickle=False)
        _check_whole(data, folder)
    except MALFORMED as error:
        raise _refusal(error, folder) from None
    return data


def _refusal(error: Exception, folder: Path) -> OSError:
    """tensordict raises RuntimeError for all of these."""
    if "allow_pickle=True" in str(error):
        message = (
            "these rows hold pickled objects, and trl_shared runs no pickles; if you trust the "
            "files, open them with TorchRL or tensordict, and pass on the tensors and text alone"
        )
        return OSError(errno.ENOTSUP, message, str(folder))
    if "Could not find the class" in str(error):
        name = str(error).partition("the class ")[2].partition(" saved in")[0]
        message = f"these rows hold the class {name}; import or define it first"
        return OSError(errno.ENOTSUP, message, str(folder))
    message = f"this TensorDict is damaged, and cannot be opened ({error}); save or copy it again"
    return OSError(errno.EBADMSG, message, str(folder))


def _check_whole(data: Any, folder: Path, key: tuple[str, ...] = ()) -> None:
    """tensordict leaves out, in silence, each key whose file is missing, and trusts the shapes."""
    if is_tensorclass(data):
        data, folder = tensorclass_parts(data)[0], folder / "_tensordict"
    if type(data) is not TensorDict:
        return
    for name, entry in read_json(folder / "meta.json").items():
        if isinstance(entry, dict):
            if (value := data.get(name, None)) is None:
                raise ValueError(f"the file of {describe((*key, name))} is missing")
            if not entry.get("is_nested") and value.shape[: data.ndim] != data.shape:
                raise ValueError(f"{describe((*key, name))} does not have the batch's shape")
            if TORCH.is_keyed(value) and (inner := folder / file_name_of(name)).is_dir():
                _check_whole(value, inner, (*key, name))


def map_tensor(file: Path, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """The file cannot be changed through the result."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if min(shape, default=0) < 0 or file.stat().st_size < count * dtype.itemsize:
        raise ValueError(f"{file.name} is cut short")
    return torch.from_file(str(file), False, count, dtype=dtype, device="cpu").view(tuple(shape))


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := TORCH.dtype_named(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def read_json(file: Path, convert: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    return json.loads(file.read_bytes(), object_hook=convert)

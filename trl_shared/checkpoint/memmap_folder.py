"""Opens a folder that `TensorDict.memmap` wrote, running no code from it (G9)."""

import errno
import json
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from trl_shared.layout.keys import describe
from trl_shared.rows.backend import TORCH


def load_memmap(folder: Path) -> Any:
    """Its files cannot be changed through the result."""
    if not (folder / "meta.json").is_file():
        message = "this is no dataset or TensorDict memmap folder; check the path, or create it"
        raise FileNotFoundError(errno.ENOENT, message, str(folder))
    try:
        data = TensorDict.load_memmap(folder, mode="r", allow_pickle=False)
        _check_whole(data, folder)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        message = f"this TensorDict cannot be opened ({error}); save it again, with tensors alone"
        raise OSError(errno.EBADMSG, message, str(folder)) from None
    return data


def _check_whole(data: Any, folder: Path, key: tuple[str, ...] = ()) -> None:
    """tensordict leaves out, in silence, each key whose file is missing."""
    if type(data) is not TensorDict:
        return
    for name, entry in json.loads((folder / "meta.json").read_bytes()).items():
        if isinstance(entry, dict):
            if (value := data.get(name, None)) is None:
                raise ValueError(f"the file of {describe((*key, name))} is missing")
            if TORCH.is_keyed(value) and (folder / name).is_dir():
                _check_whole(value, folder / name, (*key, name))

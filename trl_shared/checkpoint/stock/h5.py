"""Opens what TorchRL's H5 checkpointer saved."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from trl_shared.checkpoint.memmap_folder import map_tensor, read_json
from trl_shared.checkpoint.stock.compact import Compact
from trl_shared.checkpoint.stock.hints import Hints
from trl_shared.checkpoint.stock.stored import Stored, no_rows

_PROGRAM = Path(__file__).with_name("h5_unpack.py")


def open_h5(file: Path, hints: Hints) -> Stored:
    """A corrupt file can crash the HDF5 library, so another process reads it (G9)."""
    if importlib.util.find_spec("h5py") is None:
        message = (
            f"the checkpoint {str(file)!r} is an HDF5 file, which needs h5py; pip install h5py"
        )
        raise ModuleNotFoundError(message, name="h5py")
    with tempfile.TemporaryDirectory(prefix="trl_shared-") as name:
        child = subprocess.run(
            [sys.executable, _PROGRAM, file, folder := Path(name)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.stdout.strip().isdecimal():
            code = int(child.stdout)
            message = f"{os.strerror(code)} while unpacking {file.name}; set TMPDIR to another disk"
            raise OSError(code, message, name)
        if child.returncode:
            reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
            if reason.startswith(("ImportError", "ModuleNotFoundError")):
                raise ImportError(f"h5py cannot be imported ({reason}); install it again")
            raise ValueError(f"h5py cannot read {file.name}: {reason}")
        record = read_json(folder / "record.json")
        # The mappings outlive the files' names.
        columns = {
            tuple(key.split("/")): map_tensor(folder / str(number), _torch_dtype(dtype), shape)
            for number, (key, dtype, shape) in enumerate(record["columns"])
        }
    length = record["notes"].pop("_len")
    return Compact(columns, record["notes"], length, hints) if length else no_rows()


def _torch_dtype(name: str) -> torch.dtype:
    return torch.from_numpy(np.empty(0, name)).dtype

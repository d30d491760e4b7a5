"""Whatever a checkpoint's or a kept buffer's files hold, opening them works or raises an error
that we mean. Arguments go to libFuzzer."""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import atheris
from xxhash import xxh3_128_hexdigest

import_module("torchrl")  # first, so that it is not instrumented too
with atheris.instrument_imports(include=["trl_shared"]):
    from tests.checkpoint.fixtures import example
    from trl_shared import attach, load
    from trl_shared.checkpoint.save import checksum_of
    from trl_shared.runtime import deadline

MEANT = OSError, ValueError, TypeError, KeyError, IndexError, RuntimeError, MemoryError


def reseal(storage):
    """So that the damage gets past the checksums, to the code behind them."""
    with contextlib.suppress(Exception):
        manifest = json.loads((storage / "trl_shared.json").read_bytes())
        for name, entry in manifest["body"]["files"].items():
            if (storage / name).parent == storage:
                entry[1] = xxh3_128_hexdigest((storage / name).read_bytes())
        manifest["checksum"] = checksum_of(manifest["body"])
        (storage / "trl_shared.json").write_text(json.dumps(manifest))


def main(root):
    warnings.simplefilter("ignore")
    deadline.DEFAULT_TIMEOUT = 0.01
    with example(path=root / "whole/buffer") as rb:
        rb.dumps(root / "whole/checkpoint")
    files = sorted(
        p.relative_to(root / "whole") for p in (root / "whole").rglob("*") if p.is_file()
    )

    def open_damaged(data):
        choices = atheris.FuzzedDataProvider(data)
        name, copy = choices.PickValueInList(files), root / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(root / "whole" / name.parts[0], copy / name.parts[0])
        content = bytearray((copy / name).read_bytes())
        while choices.remaining_bytes():
            place = choices.ConsumeIntInRange(0, min(len(content), 4096))
            patch = choices.ConsumeBytes(choices.ConsumeIntInRange(1, 8))
            content[place : place + len(patch)] = patch
        (copy / name).write_bytes(content)
        reseal(copy / "checkpoint/storage")
        is_kept = name.parts[0] == "buffer"
        with (
            contextlib.suppress(*MEANT),
            attach(path=copy / "buffer", force=True)
            if is_kept
            else load(copy / "checkpoint") as rb,
        ):
            rb.extend(rb[:], timeout=0)
            rb.sample(1)

    atheris.Setup(sys.argv, open_damaged)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        main(Path(folder))

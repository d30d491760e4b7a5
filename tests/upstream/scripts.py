"""Shrinks one of TorchRL's scripts, and runs it."""

import ast
import dataclasses
import re
import shutil
import tempfile
from pathlib import Path

from tests.upstream import sandbox

SECONDS = 300
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


@dataclasses.dataclass
class Script:
    """A script, and how to make it small. Both storages get the same text and arguments."""

    path: str
    arguments: str = ""
    constants: dict = dataclasses.field(default_factory=dict)  # for those that take no arguments
    replacements: dict = dataclasses.field(default_factory=dict)
    beside: dict = dataclasses.field(default_factory=dict)  # more files, by name
    writers: int = 1  # how many processes must write to a SharedStorage


def shrink(source, script):
    """Raises if the script lacks something to change, as it might then run at full size."""
    for old, new in script.replacements.items():
        if old not in source:
            raise LookupError(f"{script.path} has no {old}")
        source = source.replace(old, new)
    tree, left = ast.parse(source), dict(script.constants)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])) in left:
            node.value = ast.Constant(left.pop(name))
    if left:
        raise LookupError(f"{script.path} does not assign {', '.join(left)}")
    return ast.unparse(tree) if script.constants else source


def run(script, checkout, log, swapped):
    """Returns why the script failed, or "" if it ran."""
    original = checkout / script.path
    with tempfile.TemporaryDirectory() as folder:
        # Scripts write logs and caches beside themselves, so they run from a copy.
        copy = Path(folder, "script", original.name)
        try:
            shutil.copytree(original.parent, copy.parent)
            copy.write_text(shrink(original.read_text(), script))
            for name, text in script.beside.items():
                (file := copy.parent / name).parent.mkdir(exist_ok=True)
                file.write_text(text)
        except (FileNotFoundError, LookupError) as error:
            return f"the checkout differs: {error}"
        ended = sandbox.run(
            [copy, *script.arguments.split()],
            folder,
            log,
            swapped=swapped,
            seconds=SECONDS,
            variables={
                "CUDA_VISIBLE_DEVICES": "",
                "HYDRA_FULL_ERROR": "1",
                "MPLBACKEND": "agg",
                "SDL_AUDIODRIVER": "dummy",
                "SDL_VIDEODRIVER": "dummy",
                "TORCHDYNAMO_DISABLE": "1",  # compiling would take minutes
            },
        )
    return failure(ended, log.read_text(errors="replace"), script.writers if swapped else 0)


def failure(ended, output, writers):
    if ended.status is None:
        return f"still running after {SECONDS} s"
    if ended.status:
        return [f"exit status {ended.status}", *_EXCEPTION.findall(output)][-1]
    if ended.writers < writers:
        return f"{ended.writers} processes wrote to a SharedStorage, not {writers}"
    return ""

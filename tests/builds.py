"""Copies of the project whose extension is built another way, or whose source is altered."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.processes import warm_python

ROOT = Path(__file__).parent.parent
NATIVE = ROOT / "trl_shared/_native"
# Where a wheel is tested, the package is installed elsewhere and ROOT has only its C sources.
PACKAGE = Path(importlib.util.find_spec("trl_shared").origin).parent


def copy_project(target):
    folders = {"trl_shared": PACKAGE, "trl_shared/_native": NATIVE, "tests": ROOT / "tests"}
    rewritten = shutil.ignore_patterns("*-pytest-*.pyc")  # other bytecode suits the copy too
    for name, folder in folders.items():
        shutil.copytree(folder, target / name, ignore=rewritten, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", target)
    return target


def _compile(native, *arguments):
    command = [
        *("cc", "-std=c11", "-O0", "-g", "-fPIC", "-pthread"),
        *("-I", native, "-isystem", sysconfig.get_path("include")),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *arguments,
    ]
    subprocess.run(command, check=True, timeout=120)


def compile_objects(folder):
    """An object file for the text of each unaltered source, which saves `build` compiling it."""
    objects = {}
    for number, source in enumerate(NATIVE.glob("*/*.c")):
        objects[source.read_text()] = target = folder / f"{number}.o"
        _compile(NATIVE, "-c", source, "-o", target)
    return objects


def build(project, *flags, objects=None):
    native = project / "trl_shared/_native"
    sources = sorted(native.glob("*/*.c"))
    parts = [(objects or {}).get(source.read_text(), source) for source in sources]
    _compile(native, "-shared", *flags, *parts, "-lm", "-o", native / "core.abi3.so")


def run_tests(project, *arguments, env=None, warm=True):
    python = warm_python() if warm else sys.executable
    # On a CI machine, pytest takes minutes to explain how two long lists differ.
    options = "-x", "-q", "--assert=plain", "-p", "no:cacheprovider"
    command = [python, "-m", "pytest", *options, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(project), **(env or {})}
    return subprocess.run(
        command, cwd=project, env=environment, capture_output=True, text=True, timeout=280
    )

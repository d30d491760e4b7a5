"""Copies of the project whose extension is built another way, or whose source is altered."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parent.parent
NATIVE = ROOT / "trl_shared/_native"
# Where a wheel is tested, the package is installed elsewhere and ROOT has only its C sources.
PACKAGE = Path(importlib.util.find_spec("trl_shared").origin).parent


def copy_project(target):
    folders = {"trl_shared": PACKAGE, "trl_shared/_native": NATIVE, "tests": ROOT / "tests"}
    caches = shutil.ignore_patterns("__py*")
    for name, folder in folders.items():
        shutil.copytree(folder, target / name, ignore=caches, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", target)
    return target


def build(project, *flags):
    native = project / "trl_shared/_native"
    command = [
        *("cc", "-std=c11", "-O0", "-g", "-shared", "-fPIC", "-pthread"),
        *("-I", native, "-isystem", sysconfig.get_path("include")),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *flags,
        *sorted(native.glob("*/*.c")),
        *("-lm", "-o", native / "core.abi3.so"),
    ]
    subprocess.run(command, check=True, timeout=120)


def run_tests(project, *arguments, env=None):
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(project), **(env or {})}
    return subprocess.run(
        command, cwd=project, env=environment, capture_output=True, text=True, timeout=280
    )

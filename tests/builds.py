"""Copies of the project whose extension is built another way, or whose source is altered."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parent.parent


def copy_project(target):
    for folder in ("trl_shared", "tests"):
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("__py*"))
    shutil.copy(ROOT / "pyproject.toml", target)
    return target


def build(project, *flags):
    native = project / "trl_shared/_native"
    command = [
        *("cc", "-std=c11", "-O0", "-g", "-shared", "-fPIC", "-pthread"),
        *("-isystem", sysconfig.get_path("include")),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *flags,
        *sorted(native.glob("*.c")),
        *("-lm", "-o", native / "core.abi3.so"),
    ]
    subprocess.run(command, check=True, timeout=120)


def run_tests(project, *arguments, env=None):
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(project), **(env or {})}
    return subprocess.run(
        command, cwd=project, env=environment, capture_output=True, text=True, timeout=280
    )

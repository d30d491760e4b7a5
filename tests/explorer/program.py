"""Builds and runs the explorer. main.c is the place to start reading it."""

import os
import shlex
import subprocess
from pathlib import Path

from tests.builds import NATIVE

HERE = Path(__file__).parent
# The fakes stand in for the files that call the system, and nothing here calls Python.
FAKED = {"background.c", "mapping.c", "os.c", "read_parallel.c", "token.c"}
PILE = NATIVE / "values/pile.c"  # it has no hooks, as piles are freed between schedules too

# A fortified longjmp refuses to go to another stack.
FLAGS = "-std=gnu2x", "-O1", "-g", "-U_FORTIFY_SOURCE", "-iquote", NATIVE
# Blocks of a few values, so that a short schedule uses them again.
SMALL_ARENA = "-DMAX_BLOCKS=32", "-DBLOCKS_PER_DOUBLING=4", "-DBLOCK_UNIT=16"
HOOKS = "-include", HERE / "hooks.h"
WARNINGS = "-Wall", "-Wextra", "-Werror=switch"


def _compile(folder, *arguments):
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *SMALL_ARENA, *arguments]
    subprocess.run(command, cwd=folder, check=True, timeout=120)


class Explorer:
    def __init__(self, folder, objects):
        self.objects, self.path = objects, folder / "explorer"
        _compile(folder, *objects, "-lm", "-o", self.path)

    @classmethod
    def build(cls, folder):
        real = [
            source
            for source in NATIVE.glob("*/*.c")
            if source.name not in FAKED and source != PILE
            if source.parent.name not in ("bindings", "net")
        ]
        _compile(folder, *HOOKS, "-c", *real)
        _compile(folder, *WARNINGS, "-c", PILE, *HERE.glob("*.c"))
        return cls(folder, sorted(folder.glob("*.o")))

    def with_source(self, source):
        """Another explorer, in which that file replaces the extension's file of the same name."""
        _compile(source.parent, *HOOKS, "-c", source)
        kept = [path for path in self.objects if path.stem != source.stem]
        return Explorer(source.parent, [*kept, source.with_suffix(".o")])

    def run(self, first_seed, count):
        command = [self.path, str(first_seed), str(count)]
        return subprocess.run(command, capture_output=True, text=True, timeout=280)

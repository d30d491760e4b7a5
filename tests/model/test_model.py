"""Checks protocol.pml exhaustively with spin. `make model` checks every trio of operations."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")

MODEL = Path(__file__).parent / "protocol.pml"
TRIOS = [("ADD2", "EDIT", "ADD1"), ("EDIT", "EDIT", "EMPTY")]
if os.environ.get("MODEL") == "all":
    TRIOS = list(itertools.combinations_with_replacement(["ADD1", "ADD2", "EDIT", "EMPTY"], 3))


def search(folder, trio, *defines):
    roles = map("{}={}".format, ["FIRST", "SECOND", "THIRD"], trio)
    flags = [f"-D{define}" for define in (*roles, "DEATHS=2", *defines)]
    for command in (
        ["spin", *flags, "-a", shutil.copy(MODEL, folder)],
        ["cc", "-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-w25"],
    ):
        output = subprocess.check_output(command, cwd=folder, text=True, timeout=280)
    return output


@pytest.mark.parametrize("trio", TRIOS, ids="-".join)
def test_protocol_holds(tmp_path, trio):
    output = search(tmp_path, trio)
    print(output)
    assert "errors: 0" in output
    assert "Search not completed" not in output
    assert "too small" not in output


@pytest.mark.parametrize(
    "removed",
    [
        "NO_CONDITION",
        "NO_FLOOR_CHECK",
        "NO_JOURNAL_CHECK",
        "NO_JOURNAL_READ",
        "NO_MARK",
        "NO_RECOVERY",
        "NO_SECOND_DESCRIPTOR",
        "NO_STAMP",
        "NO_WAIT",
    ],
)
@pytest.mark.slow
def test_each_protection_is_needed(tmp_path, removed):
    trio = ("EDIT", "EDIT", "ADD1") if removed == "NO_CONDITION" else ("ADD2", "EDIT", "ADD1")
    assert "assertion violated" in search(tmp_path, trio, removed)

"""Runs a file of TorchRL's buffer tests, and compares the outcomes on the two storages."""

import json
import shutil
import tempfile
from pathlib import Path

from tests.upstream import sandbox

SECONDS_A_FILE, SECONDS_A_TEST = 1800, 120


def names(checkout):
    return sorted(path.stem for path in checkout.glob("test/rb/test_*.py"))


def run(name, checkout, log, swapped):
    """Returns the recorder's records by case, or None if pytest did not get to the end."""
    with tempfile.TemporaryDirectory() as folder:
        # In the checkout, pytest would write caches and import the checkout's `torchrl`.
        shutil.copytree(checkout / "test/rb", Path(folder, "test/rb"))
        for file in ("pytest.ini", "test/conftest.py"):
            shutil.copy(checkout / file, Path(folder, file))
        records = Path(folder, "records")
        records.touch()
        options = "-p", "tests.upstream.recorder", "--runslow", f"--timeout={SECONDS_A_TEST}"
        ended = sandbox.run(
            ["-m", "pytest", *options, f"test/rb/{name}.py"],
            folder,
            log,
            swapped=swapped,
            seconds=SECONDS_A_FILE,
            variables={"UPSTREAM_RECORDS": str(records)},
        )
        if ended.status not in (0, 1):
            return None
        return {each["case"]: each for each in map(json.loads, records.read_text().splitlines())}


def comparable(stock, ours):
    """Our records of the cases that pass on stock, less those that the swap does not reach."""
    absent = {"id": "", "outcome": "absent", "error": "not collected", "used": False}
    for case, before in stock.items():
        after = ours.get(case, {**absent, "case": case})
        if before["outcome"] == "passed" and (after["used"] or after["outcome"] != "passed"):
            yield after

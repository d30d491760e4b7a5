"""The real protocol keeps G1 to G4 in every schedule tried. `make explore` tries many more."""

import os

import pytest

from tests.explorer.program import Explorer

SCHEDULES = int(os.environ.get("SCHEDULES", 20_000))
PER_TEST = 100_000


@pytest.fixture(scope="session")
def explorer(tmp_path_factory):
    return Explorer.build(tmp_path_factory.mktemp("explorer"))


@pytest.mark.parametrize("first_seed", range(0, SCHEDULES, PER_TEST))
def test_every_call_completes_and_agrees_with_the_history(explorer, first_seed):
    result = explorer.run(first_seed, min(PER_TEST, SCHEDULES - first_seed))
    assert result.returncode == 0, f"{result.stdout}Repeat it with: {explorer.path} SEED 1"
    totals = dict(line.split() for line in result.stdout.splitlines())
    assert "0" not in totals.values(), f"the schedules left something untested: {totals}"

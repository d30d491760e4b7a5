"""A process that is adding keys is killed or paused before each thing that it does to a file."""

import itertools
import os
import pickle
import signal
import sys

import numpy as np
import pytest

from tests.processes import is_stopped, wait_for
from trl_shared import SharedReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:adding ", "ignore:.*began with integers")

# A new key, the heap's first column, and a float among integers.
ROW = {"id": 1, "reward": 0.5, "loc": np.ones(2, "f4"), "note": "text"}
RIVALS = {
    "the same keys": ROW | {"id": 2},
    "other keys": {"id": 2, "reward": 2, "scale": 2.0, "name": "rival"},
    "another shape": {"id": 2, "reward": 2, "loc": np.ones(3, "f4")},
}


def _add_and_stop(rb, step):
    steps, folder = itertools.count(), str(rb.storage._rows.store.folder)

    def stop_if_due(event, arguments):
        is_step = event in ("open", "os.mkdir", "os.link", "os.listdir", "os.remove")
        if is_step and str(arguments[0]).startswith(folder) and next(steps) == step:
            signal.raise_signal(signal.SIGSTOP)

    sys.addaudithook(stop_if_due)
    return _try_to_add(rb, ROW)


def _try_to_add(rb, row):
    try:
        rb.add(row, timeout=0)
    except ValueError:  # the other shape came first
        return []
    return [row]


def _assert_holds(rb, rows):
    data = rb[:].exclude("index").to_dict()
    found = {int(number): place for place, number in enumerate(data["id"])}
    assert sorted(found) == sorted(row["id"] for row in rows)
    for row in rows:
        assert row.keys() <= data.keys()
        for key, column in data.items():
            blank = None if isinstance(column, list) else 0
            assert np.all(np.asarray(column[found[row["id"]]]) == row.get(key, blank)), key


@pytest.mark.slow
@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.parametrize("is_killed", [False, True], ids=["paused", "killed"])
def test_others_go_on_at_each_step_of_adding_keys(processes, rival, is_killed):
    for step in itertools.count():
        with SharedReplayBuffer(8) as rb:
            rb.add(first := {"id": 0, "reward": 7})
            (unaware := pickle.loads(pickle.dumps(rb)))[:]
            victim = processes.start(_add_and_stop, rb, step)
            wait_for(lambda v=victim: not v.process.is_alive() or is_stopped(v.pid))
            if not victim.process.is_alive():
                assert victim.result()
                assert step > 10
                return
            if is_killed:
                victim.kill()

            rows = [first, *[ROW] * (len(rb) - 1)]
            _assert_holds(rb, rows)
            rows += _try_to_add(rb, RIVALS[rival])
            rows += _try_to_add(unaware, {"id": 3, "reward": 3})
            _assert_holds(rb, rows)
            if not is_killed:
                victim.resume()
                rows += [row for row in victim.result() if row["id"] not in (r["id"] for r in rows)]
            # Only of two shapes is one refused.
            assert len(rows) >= 4 - is_killed - (rival == "another shape")
            for handle in (rb, unaware, pickle.loads(pickle.dumps(rb))):
                _assert_holds(handle, rows)

            # G7: whoever adds the next key frees what the victim reserved in vain.
            rb.add({"id": 4, "reward": 4, "last": True})
            names = os.listdir(rb.storage._rows.store.folder)
            kinds = [name.split("-")[0].removesuffix(".json") for name in names]
            assert kinds.count("columns") == kinds.count("schema")

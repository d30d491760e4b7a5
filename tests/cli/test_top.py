"""The writers that `trl-shared top` shows."""

import os
import re
import threading
import time

import numpy as np
import pytest

import trl_shared
import trl_shared.numpy as shared
from tests.processes import DEADLINE, wait_for
from trl_shared.cli.top import _Screen
from trl_shared.cli.writers import Writers
from trl_shared.ring.streams import Origin, number_of, origin_of, stream_id


def writers_in(text):
    """The rate, the last write and the state of each process, in the last update."""
    lines = text.rpartition("WRITER")[2].strip().splitlines()[1:]
    cells = [re.split(" {2,}", line) for line in lines]
    return {cell[1]: (float(cell[2].replace(",", "")), *cell[3:]) for cell in cells}


def write_for_ever(open_buffer):
    rb = open_buffer()
    while True:
        rb.extend({"n": np.zeros(10)})
        time.sleep(0.005)


@pytest.mark.parametrize("where", ["name", "address"])
def test_live_and_dead_writers_here_and_remote(cli, processes, where):
    rb = trl_shared.SharedReplayBuffer(100_000, name="run")
    with trl_shared.rpc.serve(rb, 0) as server:
        ways = (
            lambda: shared.attach("run"),
            lambda: shared.connect(server.address, transport="network"),
        )
        dead = [processes.start(lambda way=way: way().add({"n": 0.0})) for way in ways]
        for child in dead:
            child.result()
        live = [processes.start(write_for_ever, way) for way in ways]
        wait_for(lambda: len(Writers(rb.storage._rows.store).all()) == 4)
        text = cli("top", "run" if where == "name" else server.address, "-n1", "--interval=0.3")
    found = writers_in(text)
    assert len(found) == 4
    for process in (f"{live[0].pid}", f"{live[1].pid} (remote)"):
        rate, last, state = found[process]
        assert (0 < rate <= 2100, float(last.split()[0]) < 0.3, state) == (True, True, "writing")
    assert found[f"{dead[0].pid}"][::2] == (0, "gone" if where == "name" else "silent")
    assert found[f"{dead[1].pid} (remote)"][::2] == (0, "silent")
    assert re.fullmatch(r"over [\d.]+ s and [\d,]+ rows ago", found[f"{dead[0].pid}"][1])


def test_writer_that_dies_while_it_is_watched(cli, processes):
    rb = shared.ReplayBuffer(100, name="run")
    writer = processes.start(write_for_ever, lambda: shared.attach("run"))
    wait_for(lambda: len(rb))
    (killer := threading.Timer(0.3, writer.kill)).start()
    text = cli("top", "-n4", "--interval=0.2")
    killer.join(DEADLINE)
    rate, last, state = writers_in(text)[str(writer.pid)]
    assert (rate, state, "writing" in text) == (0, "gone", True)
    assert float(last.removesuffix(" s ago")) > 0.1


def test_rows_are_counted_across_new_streams_laps_and_empty():
    rb, other = shared.ReplayBuffer(10, name="run"), shared.attach("run")
    writers = Writers(rb._store)
    for _ in range(3):
        for handle in (rb, other, rb, other, rb):
            handle.add({"n": 0})
        writers.update()
    assert [writer.rows for writer in writers.all()] == [9, 6]
    for _ in range(4):
        rb.end_streams()
        rb.extend({"n": np.zeros(25, int)})
    writers.update()
    rb._store.empty()
    rb.add({"n": 0})
    writers.update()
    assert [writer.rows for writer in writers.all()] == [110, 6]


def test_top_outlasts_a_buffer_that_is_removed(cli):
    with shared.ReplayBuffer(8, name="run") as rb:
        rb.add({"n": 0})
    (remover := threading.Timer(0.15, trl_shared.unlink, ["run"])).start()
    assert cli("top", "-n5", "--interval=0.1").endswith("Nothing is shared.\n")
    remover.join(DEADLINE)


def test_shutdown_shows(cli):
    shared.ReplayBuffer(8, name="run").shutdown()
    assert "shut down" in cli("ls")
    assert "shut down" in cli("top", "-n1", "--interval=0.01")


def test_stream_ids_stay_distinct_and_in_order_when_numbers_grow_large():
    ids = [stream_id(number, True) for number in (1, 2**39 - 1, 2**39, 2**39 + 1)]
    assert ids == sorted(set(ids))
    assert list(map(origin_of, ids)) == [Origin(os.getpid(), True)] * 2 + [Origin(0, False)] * 2
    assert number_of(ids[1]) == 2**39 - 1


def test_writers_with_one_pid_are_told_apart_once_both_have_written_again():
    first, second = shared.ReplayBuffer(100, name="run"), shared.attach("run")
    writers = Writers(first._store)
    for handle, rows in [(first, 10), (second, 0), (first, 1), (second, 2)]:
        handle.extend({"n": np.zeros(max(1, rows))})
        writers.update()
    assert [(writer.number, writer.rows) for writer in writers.all()] == [(1, 12), (2, 2)]


def test_rows_of_a_checkpoint_count_as_one_writers(tmp_path):
    rb = trl_shared.SharedReplayBuffer(100)
    for _ in range(50):
        rb.add({"n": 0})
        rb.end_streams()
    rb.dumps(tmp_path)
    (writer,) = Writers(trl_shared.load(tmp_path).storage._rows.store).all()
    assert writer.origin.pid == 0


def test_top_follows_a_name_to_the_next_runs_buffer():
    shared.ReplayBuffer(8, name="run").close()
    screen = _Screen(["run"])
    trl_shared.unlink("run")
    shared.ReplayBuffer(9, name="run").close()
    screen.report()
    screen.watch(0.01)
    assert screen.report().startswith("run: 0 of 9")

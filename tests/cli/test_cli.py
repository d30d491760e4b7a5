"""The `trl-shared` command, run as users run it."""

import json
import os
import signal
import socket
import subprocess

import pytest
import torch
from torchrl.record import CSVLogger

import trl_shared
from tests.net.zeromq.conftest import COMMAND
from tests.processes import DEADLINE, output_of, wait_for
from tests.replay.rows import batch, ids_in
from trl_shared import SharedDataset, SharedReplayBuffer, attach
from trl_shared.hogwild import SharedCounter, SharedParameters


def run(*arguments, status=0):
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if status else done.stdout


def abandon(processes):
    with pytest.raises(EOFError):
        processes.call(lambda: [SharedReplayBuffer(8), os.kill(os.getpid(), signal.SIGKILL)])


def test_info_shows_sizes_that_vary_and_no_limit():
    with SharedReplayBuffer(8, name="graphs", ragged=True) as rb:
        rb.add({"edges": torch.zeros(2, 3)})
        lines = [line.split() for line in run("info", "graphs").splitlines()]
    assert ["edges", "float32", "(-1,", "-1)", "ragged"] in lines
    assert ["limit", "None"] in lines


def test_ls_and_info(processes):
    assert json.loads(run("ls", "--json")) == []
    rb = SharedReplayBuffer(8, name="a run")
    rb.add({"next": {"\x1b[2J": torch.zeros(3)}})
    SharedDataset.create(batch(range(5)), name="starts").close()
    SharedParameters(torch.nn.Linear(1, 1), name="policy").close()
    _counter = SharedCounter(name="steps")
    abandon(processes)
    found = {
        (e["name"], e["kind"], e["size"], e["status"]) for e in json.loads(run("ls", "--json"))
    }
    assert found == {
        *[("a run", "buffer", 1, "in use"), (None, "buffer", 0, "abandoned")],
        *[("starts", "dataset", 5, "idle"), ("steps", "counter", None, "in use")],
        ("policy", "parameter set", 1, "idle"),
    }
    assert "1 of 8 (12%)" in run("ls")
    assert "next.\\x1b[2J  float32" in run("info", "a run")
    processes = json.loads(run("info", "a run", "--json"))["processes"]
    assert [process["pid"] for process in processes] == [os.getpid()]
    assert "nothing is named 'other'" in run("info", "other", status=1)


def test_ls_loads_no_torch(processes):
    program = "import sys, trl_shared.cli.main as m; m.main(['ls']); print('torch' in sys.modules)"
    assert output_of(processes.program(program)).endswith("False\n")


def test_top_shows_rates_and_who_waits(processes):
    empty, busy = SharedReplayBuffer(8, name="empty"), SharedReplayBuffer(8, name="busy")
    full = SharedReplayBuffer(1, name="full", consume_after_n_samples=1)
    learner = processes.start(lambda: empty.sample(1, wait=True))
    actor = processes.start(lambda: [full.add(batch(row)) for row in range(2)])
    processes.start(lambda: list(iter(lambda: busy.add(batch(1)), None)))

    def shows_all():
        text = " ".join(run("top", "-n1", "--interval=0.2").split())
        waits = f"{learner.pid} waits for rows" in text and f"{actor.pid} waits for room" in text
        return waits and text.count(" 0 written/s") == 2 and text.count("written/s") == 3

    wait_for(shows_all)
    learner.pause()
    assert f"{learner.pid} paused" in " ".join(run("top", "empty", "-n1", "--interval=0.1").split())


def test_rm_and_clean_touch_only_what_is_ours_and_unused(processes, shared_dir, tmp_path):
    (shared_dir / "trl_shared-notes").mkdir()
    (tmp_path / "notes").write_text("mine")
    used, _unnamed = SharedReplayBuffer(8, name="used"), SharedReplayBuffer(8)
    SharedReplayBuffer(8, name="idle").close()
    SharedReplayBuffer(8, path=tmp_path).close()
    abandon(processes)
    assert "Removed 1 " in run("clean")
    assert f"in use by [{os.getpid()}]" in run("rm", "idle", "used", status=1)
    assert len(json.loads(run("ls", "--json"))) == 3
    run("rm", "idle", tmp_path)
    run("rm", "--force", "used")
    used.add(batch(1))
    assert "holds no buffer" in run("rm", tmp_path, status=1)
    assert [entry["name"] for entry in json.loads(run("ls", "--json"))] == [None, None]
    assert (os.listdir(tmp_path), (shared_dir / "trl_shared-notes").exists()) == (["notes"], True)


@pytest.mark.slow
def test_save_and_load(tmp_path):
    SharedReplayBuffer(8, name="run").extend(batch(range(5)))
    run("save", "run", tmp_path / "saved")
    assert "Loaded 3 rows" in run("load", tmp_path / "saved", tmp_path / "disk", "--max-size=3")
    assert ids_in(attach(path=tmp_path / "disk")[:]) == [2, 3, 4]
    assert len(trl_shared.load(tmp_path / "saved")) == 5


def test_stats_feed_torchrls_loggers(tmp_path):
    rb = SharedReplayBuffer(8, samples_per_insert=1)
    rb.add({"text": "a"})
    CSVLogger("run", str(tmp_path)).log_metrics(rb.stats(), step=3)
    assert (tmp_path / "run/scalars/heap_bytes.csv").read_text().strip() == "3,2.0"


@pytest.mark.parametrize("damage", ["lost", "garbled"])
def test_rm_frees_the_name_of_a_damaged_buffer(damage, shared_dir):
    with SharedReplayBuffer(8, name="run") as rb:
        record = rb.storage._rows.store.segment.path / "meta.json"
    record.unlink() if damage == "lost" else record.write_text("{")
    if damage == "lost":
        assert "trl-shared rm" in run("info", "run", status=1)
    else:
        assert "--force" in run("rm", "run", status=1)
    run("rm", "--force", "run")
    run("clean")
    assert not os.listdir(shared_dir)


def test_refused_serve_leaves_no_new_buffer(shared_dir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for target in ("run", str(tmp_path / "run")):
            port = str(taken.getsockname()[1])
            assert "cannot listen" in run("serve", target, port, "--max-size=8", status=1)
    assert not os.listdir(shared_dir)
    with pytest.raises(FileNotFoundError):
        attach(path=tmp_path / "run")

"""What a server logs, and its metrics."""

import fcntl
import logging
import os
import socket
import threading
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import trl_shared
import trl_shared.numpy as shared
from tests.processes import DEADLINE, wait_for

COMMAND = "import sys, trl_shared.cli.main as m; m.main(sys.argv[1:])"


@pytest.mark.parametrize("options", [{}, {"encrypt": True}, {"workers": 2}], ids=str)
def test_log_has_connections_refusals_and_the_end(caplog, options):
    caplog.set_level(logging.INFO, "trl_shared")
    with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(8, name="run"), 0, **options) as server:
        shared.connect(server.address, transport="network").close()
        with pytest.raises(PermissionError):
            shared.connect(server.address, token="a wrong secret")
        wait_for(lambda: "refused" in caplog.text)
    start = f"The server at {server.address} "
    lines = [(record.levelname, record.message.removeprefix(start)) for record in caplog.records]
    client = "a client that could not finish the handshake" if "encrypt" in options else "127.0.0.1"
    assert list(dict.fromkeys(lines)) == [
        ("INFO", "started serving 'run'"),
        ("INFO", "accepted a connection from 127.0.0.1"),
        ("WARNING", f"refused {client}: wrong token"),
        ("INFO", "stopped serving 'run'"),
    ]


def test_command_logs_and_serves_metrics(processes):
    name = 'a "run"\\'
    server = processes.program(
        COMMAND, "serve", name, 0, "--max-size=8", "--metrics=0", "--workers=2"
    )
    address, url = (server.stdout.readline().split()[-1] for _ in range(2))
    assert url.startswith("http://127.0.0.1:")
    rb = shared.connect(address, transport="network")
    rb.extend({"n": np.arange(10)})
    rb.sample(3)
    rb.shutdown()

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=DEADLINE) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    found = {s.name.removeprefix("trl_shared_"): s for family in families for s in family.samples}
    assert {sample.labels["buffer"] for sample in found.values()} == {name}
    assert found["writer_rows_total"].labels["pid"] == str(os.getpid())
    assert found.pop("memory_bytes").value == rb.stats()["memory_bytes"]
    assert 0 <= found.pop("writer_silent_seconds").value < DEADLINE
    assert {key: sample.value for key, sample in found.items()} == {
        **{"size": 8, "capacity": 8, "shut_down": 1, "written_rows_total": 10},
        **{"sample_calls_total": 1, "sampled_rows_total": 3, "evicted_rows_total": 0},
        "writer_rows_total": 10,
    }

    (watchdog := threading.Timer(DEADLINE, server.kill)).start()
    log = ""
    while "has been shut down" not in log and server.poll() is None:
        log += server.stderr.readline()
    server.terminate()
    log += server.stderr.read()
    watchdog.cancel()
    assert server.wait(DEADLINE) == 0
    assert "accepted a connection from 127.0.0.1" in log
    assert log.endswith(f"stopped serving {name!r}\n")


def test_refused_metrics_leave_no_buffer(processes, shared_dir):
    arguments = "serve", "run", 0, "--max-size=8", "--metrics"
    hidden = "import sys; sys.modules['prometheus_client'] = None; "
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = processes.program(COMMAND, *arguments, taken.getsockname()[1])
        lacking = processes.program(hidden + COMMAND, *arguments, 0)
        assert "give --metrics a free port" in busy.communicate(timeout=DEADLINE)[1]
        assert "trl-shared[metrics]" in lacking.communicate(timeout=DEADLINE)[1]
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("workers", [1, 2])
def test_handler_that_raises_and_then_hangs_keeps_no_client_out(caplog, workers):
    seen, is_over = [], threading.Event()

    def fail(record):
        if "accepted" in record.getMessage():
            seen.append(record)
            if len(seen) == 1:
                raise ZeroDivisionError
            is_over.wait(DEADLINE)
        return False

    caplog.set_level(logging.INFO, "trl_shared")
    caplog.handler.addFilter(fail)
    try:
        with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(8), 0, workers=workers) as server:
            for _ in range(4):
                shared.connect(server.address, transport="network", timeout=5).close()
            wait_for(lambda: len(seen) == 2)
            is_over.set()
    finally:
        is_over.set()
        caplog.handler.removeFilter(fail)


def test_command_ends_though_nobody_reads_its_log(processes):
    server = processes.program(COMMAND, "serve", "run", 0, "--max-size=8")
    fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
    address = server.stdout.readline().split()[-1]
    for _ in range(100):
        shared.connect(address, transport="network", timeout=5).close()
    server.terminate()
    assert server.wait(DEADLINE) == 0

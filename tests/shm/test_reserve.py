"""G7: no room is an exception that says what to do, never a SIGBUS."""

import errno
import os
import resource
import signal

import numpy as np
import pytest

from tests.processes import can_unshare, output_of
from tests.ring.rows import append, contents, make_ring
from trl_shared import SharedReplayBuffer
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Column, Schema, Settings
from trl_shared.shm.reserve import memory_limits

MOUNT = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && unset TRL_SHARED_DIR && exec "$@"'
CONTAINER = ("unshare", "--mount", "sh", "-c", MOUNT, "sh")
needs_mounts = pytest.mark.skipif(not can_unshare("--mount"), reason="cannot mount a tmpfs")


@needs_mounts
def test_default_container_gets_bytes_needed_bytes_free_and_the_remedy(processes):
    program = """
        from tests.ring.rows import *
        try:
            make_ring(100_000, words=128, name="ring")
        except OSError as error:
            print(error)
        ring = make_ring(100_000, words=8, name="ring")  # the refusal fixed no schema
        append(ring, range(1, 100_001))
    """
    message = output_of(processes.program(program, wrapper=CONTAINER))
    rows, log, words, journal = 100_000 * (1024 + 40), 8192 * 8, 160, 4096
    assert f"needs {rows + log + words + journal} bytes" in message
    assert "'/dev/shm' has 67" in message
    assert "--shm-size" in message
    assert "TRL_SHARED_DIR" in message


@needs_mounts
def test_rows_fit_even_after_others_fill_the_file_system(processes):
    program = """
        import contextlib, pytest
        from tests.ring.rows import *
        ring = make_ring(30_000, words=128)
        append(ring, range(1, 1001))
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb") as filler:
            filler.write(bytes(64 << 20))
        for first in range(1001, 40_000, 1000):
            append(ring, range(first, first + 1000))
        before = contents(ring)
        with pytest.raises(OSError, match="needs"):
            append(ring, range(1, 5000))  # a larger journal
        assert contents(ring) == before
    """
    assert output_of(processes.program(program, wrapper=CONTAINER)) == ""


@needs_mounts
def test_racing_first_writers_need_room_for_one_set_of_columns(processes):
    program = """
        from tests.processes import Processes
        from tests.ring.rows import *
        processes = Processes()
        write = lambda row: append(make_ring(50_000, words=128, name="ring"), [row])
        for child in [processes.start(write, row) for row in range(1, 7)]:
            child.result()
        print(reopen("ring").size())
    """
    assert output_of(processes.program(program, wrapper=CONTAINER)) == "6\n"


def test_every_byte_is_reserved_at_once():
    ring = make_ring(5_000, words=100)
    for name, size in ring.schema.files().items():
        assert (ring.columns / name).stat().st_blocks * 512 >= size


def test_absurd_size_is_refused_and_leaves_nothing():
    ring = LocalRing.open(Settings(1 << 40))
    with pytest.raises(OSError, match="needs") as caught:
        ring.define(Schema.fitted(ring.settings, (), (Column("int64", 8, (1 << 30,)),), None))
    assert caught.value.errno == errno.ENOSPC
    assert sorted(os.listdir(ring.segment.path)) == ["control", "meta.json"]


def test_refusal_that_no_check_foresaw_leaves_nothing(processes):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(OSError, match="needs"):
            make_ring(10_000, words=128, name="ring")
        ring = make_ring(10_000, words=2, name="ring")
        append(ring, [1])
        return contents(ring)[0], len(list(ring.segment.path.glob("columns-*")))

    assert processes.call(limited) == ([1], 1)


CGROUPS = {
    "0::/pod/job": {
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "700\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 20\ninactive_file 30\n",
    },
    "5:cpu:/x\n4:memory:/docker/hidden": {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["v2", "v1"])
def test_memory_limits_count_cache_as_free(tmp_path, membership):
    machine = {"proc/meminfo": "MemAvailable: 3 kB\nSwapFree: 1 kB\n"}
    for name, text in {**machine, "proc/self/cgroup": membership, **CGROUPS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [free for free, _, _ in memory_limits(tmp_path)] == [4096, 350]


@pytest.mark.parametrize(
    ("shape", "has_twin", "advice"),
    [
        ((4, 84, 84), True, "dedup={'pixels': -3} stores each once; compress=['pixels']"),
        ((84, 84, 4), False, "dedup={'pixels': -1} stores each once; compress=['pixels']"),
        ((9000,), True, "dedup=['pixels'] stores it once"),
    ],
)
def test_buffer_that_is_too_large_is_told_what_would_help(shape, has_twin, advice):
    row = {"next": {"pixels": np.zeros(shape)}} if has_twin else {}
    with pytest.raises(OSError, match="the buffer needs") as raised:
        SharedReplayBuffer(10**10).add(row | {"pixels": np.zeros(shape)})
    assert advice in str(raised.value)


@needs_mounts
def test_arena_with_no_more_room_refuses_writes_and_loads_and_changes_nothing(processes, tmp_path):
    program = f"""
        import pytest
        from trl_shared import SharedReplayBuffer
        rows = {{"text": ["a" * 100_000] * 10}}
        with SharedReplayBuffer(2000, scratch_dir={str(tmp_path)!r}) as large:
            for _ in range(80):
                large.extend(rows)
            state = large.state_dict()

        rb = SharedReplayBuffer(2000)
        with pytest.raises(OSError):
            while True:
                rb.extend(rows)
        before = rb.stats()
        assert before["heap_bytes"] > 60 << 20
        for _ in range(20):
            with pytest.raises(OSError, match="needs .* has .* free.*--shm-size.*heap_size="):
                rb.extend(rows)
        with pytest.raises(OSError, match="needs"):
            rb.load_state_dict(state)
        assert (rb.stats(), set(rb["text"])) == (before, set(rows["text"]))
        rb.empty()
        for _ in range(50):
            rb.extend(rows)
    """
    assert output_of(processes.program(program, wrapper=CONTAINER, warm=True)) == ""

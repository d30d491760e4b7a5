"""`trl-shared peek`, and `info` on what is not a local buffer."""

import itertools
import os
import socket

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictMaxValueWriter, TensorDictReplayBuffer

import trl_shared
from tests.cli.test_cli import abandon
from tests.processes import output_of, wait_for
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer
from trl_shared.hogwild import SharedCounter
from trl_shared.shm.file_lock import run_locked


@pytest.fixture(params=["name", "address", "checkpoint"])
def target_of(request, tmp_path):
    """For a buffer named "run"."""

    def target(rb):
        if request.param == "address":
            request.addfinalizer((server := trl_shared.rpc.serve(rb, 0)).close)
            return server.address
        if request.param == "checkpoint":
            rb.dumps(tmp_path / "saved")
            return tmp_path / "saved"
        return "run"

    return target


def by_key(found):
    return {".".join(map(str, column["key"])): column for column in found["columns"]}


def ends(figures):
    return figures["min"], figures["mean"], figures["max"]


def step(number, length, reward=1.0, **others):
    return {"next": {"reward": [reward], "done": [number % length == length - 1]}, **others}


@pytest.mark.filterwarnings("ignore:adding", "ignore:.*float32")
def test_every_kind_of_column(cli, target_of):
    rb = SharedReplayBuffer(8, name="run", ragged=["tokens"], compress=["zipped"], dedup=["frame"])
    for n, value in enumerate([1.0, float("nan"), float("inf"), 3.0]):
        row = {
            "value": value,
            "void": float("nan"),
            "half": torch.tensor([n, -n], dtype=torch.bfloat16),
            "complex": torch.tensor(3 + 4j),
            "big": torch.tensor(2**62 + n),
            "flag": n == 0,
            "nothing": torch.zeros(0),
            "text": "a" * n,
            "tokens": torch.full([n], n),
            "zipped": torch.full([50], n, dtype=torch.uint8),
            "frame": torch.full([50], n // 2),
            "widened": n if n < 3 else 0.5,
            "\x1b[2J": 0,
        }
        rb.add(row | ({"late": 8.0} if n == 3 else {}))
    found = by_key(cli("peek", target := target_of(rb), "--json"))
    assert {key: ends(column) for key, column in found.items()} == {
        **dict.fromkeys(["void", "nothing", "text"], (None, None, None)),
        **{"value": (1, 2, 3), "half": (-3, 0, 3), "complex": (5, 5, 5), "flag": (0, 0.25, 1)},
        **{"big": (2**62, 2**62, 2**62 + 3), "tokens": (1, pytest.approx(14 / 6), 3)},
        **{"zipped": (0, 1.5, 3), "frame": (0, 0.5, 1), "widened": (0, 0.875, 2)},
        **{"late": (0, 2, 8), "\x1b[2J": (0, 0, 0)},
    }
    assert (found["value"]["nans"], found["value"]["infs"], found["void"]["nans"]) == (1, 1, 4)
    assert ends(found["text"]["length"]) == ends(found["tokens"]["length"]) == (0, 1.5, 3)
    text = " ".join(cli("peek", target).split())
    assert "value float32 () 1 3 2 1 1" in text
    assert "0 to 3 bytes, mean 1.5" in text
    assert "\x1b" not in text


def test_empty_buffer(cli, target_of):
    target = target_of(SharedReplayBuffer(8, name="run"))
    found = cli("peek", target, "--json")
    assert (found["rows_read"], found["columns"], found["age"]) == (0, [], None)
    assert "0 of 8" in cli("peek", target)


def test_emptied_buffer(cli, target_of):
    (rb := SharedReplayBuffer(8, name="run")).add(step(0, 1))
    rb.empty()
    found = cli("peek", target_of(rb), "--json")
    assert (found["rows_read"], found["episodes"], found["columns"][0]["max"]) == (0, None, None)


def test_large_buffer_is_sampled_with_priorities_and_age(cli, target_of):
    rb = SharedReplayBuffer(6000, name="run", sampler=SharedPrioritizedSampler())
    rb.extend({"n": torch.arange(9000), "td_error": torch.arange(9000) % 3 + 1.0})
    found = cli("peek", target_of(rb), "--json")
    assert (found["size"], found["rows_read"]) == (6000, 4096)
    assert ends(by_key(found)["n"]) == pytest.approx((3000, 6000, 9000), abs=150)
    assert ends(found["age"]) == pytest.approx((0, 3000, 6000), abs=150)
    assert ends(found["priorities"]) == pytest.approx((1, 2, 3), abs=0.1)


@pytest.mark.parametrize(("max_size", "count"), [(100, 10 + 6), (40, 6 + 3)])
def test_episodes_of_interleaved_writers(cli, target_of, max_size, count):
    """Those that the ring has cut, and those that go on, would seem shorter."""
    rb, other = SharedReplayBuffer(max_size, name="run"), trl_shared.attach("run")
    for n in range(31):
        rb.add(step(n, 3, 2.0))
        other.add(step(n, 5, -1.0))
    found = cli("peek", target_of(rb), "--json")["episodes"]
    assert (found["count"], found["length"]["min"], found["length"]["max"]) == (count, 3, 5)
    assert (found["return"]["min"], found["return"]["max"]) == (-5, 6)


@pytest.mark.parametrize("form", ["lanes", "flat", "ids alone"])
def test_episodes_of_one_writers_environments(cli, form):
    rb = SharedReplayBuffer(150, name="run", ndim=2 if form == "lanes" else 1)
    for start in range(0, 100, 10):
        time = torch.arange(start, start + 10) + torch.arange(4)[:, None]
        rows = TensorDict(episode=time // 7 * 4 + torch.arange(4)[:, None], batch_size=[4, 10])
        rows["next", "reward"] = torch.ones(4, 10, 1)
        if form != "ids alone":
            rows["next", "done"] = (time % 7 == 6)[..., None]
        rb.extend(rows.exclude("episode") if form == "lanes" else rows.reshape(-1))
    found = cli("peek", "run", "--json")["episodes"]
    assert ends(found["length"]) == ends(found["return"]) == (7, 7, 7)
    assert found["count"] >= 9


@pytest.mark.parametrize("limit", [{"consume_after_n_samples": 1}, {"samples_per_insert": 1}, {}])
def test_it_takes_and_counts_nothing(cli, limit):
    rb = SharedReplayBuffer(8, name="run", **limit)
    rb.extend({"n": torch.arange(6)})
    rb.sample(2)
    with trl_shared.rpc.serve(rb, 0) as server:
        before = rb.stats()
        for target in ("run", server.address):
            found = cli("peek", target, "--json")
            assert (by_key(found)["n"]["max"], found["priorities"]) == (5, None)
        assert rb.stats() == before
    assert len(rb.sample(4)) == 4


def test_it_leaves_an_abandoned_buffer_in_place(cli, processes):
    abandon(processes)
    (before,) = cli("ls", "--json")
    assert cli("peek", before["id"], "--json")["size"] == 0
    assert cli("ls", "--json") == [before]


def test_beside_a_writer_that_laps_and_evicts(cli, processes):
    rb = SharedReplayBuffer(300, name="run", heap_size=20_000)
    rows = [step(n, 5, text="x" * 100) for n in range(5)]
    processes.start(lambda: [None for _ in itertools.count() if rb.extend(rows) is None])
    wait_for(lambda: rb.write_count > 1000)
    for _ in range(20):
        found = cli("peek", "run", "--json")
        if found["episodes"]["count"]:
            assert ends(found["episodes"]["return"]) == (5, 5, 5)
        assert by_key(found)["text"]["length"]["min"] in (100, None)


def test_ranked_buffer_has_no_episodes_and_no_age(cli):
    rb = SharedReplayBuffer(2, name="run", writer=TensorDictMaxValueWriter(rank_key="n"))
    rb.extend([step(0, 1, n=float(n)) for n in (5, 1, 7, 2)])
    found = cli("peek", "run", "--json")
    assert (ends(by_key(found)["n"]), found["episodes"], found["age"]) == ((5, 6, 7), None, None)
    assert "WRITER" not in cli("top", "run", "-n1", "--interval=0.01")


def test_path_stock_checkpoint_and_one_of_several_served(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = SharedReplayBuffer(8, path="kept")
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    for rb in (kept, stock, named := SharedReplayBuffer(8, name="run")):
        rb.extend(TensorDict(n=torch.arange(5), batch_size=[5]))
    stock.dumps("stock")
    with (
        trl_shared.rpc.serve(named, 0) as first,
        trl_shared.rpc.serve(SharedReplayBuffer(8), first.address),
    ):
        for target in ("kept", "stock", f"run@{first.address}"):
            assert ends(by_key(cli("peek", target, "--json"))["n"]) == (0, 2, 4)
            assert cli("info", target, "--json")["size"] == 5


def test_info_is_the_same_wherever_the_rows_are(cli, target_of):
    rb = SharedReplayBuffer(8, name="run", min_size=2)
    rb.extend([step(n, 3) for n in range(10)])
    rb.sample(3)
    keys = "size", "capacity", "write_count", "sample_calls", "samples_returned", "limit", "columns"
    target = target_of(rb)
    here, there = cli("info", "run", "--json"), cli("info", target, "--json")
    assert [there[key] for key in keys] == [here[key] for key in keys]
    assert [there[key] for key in keys[:5]] == [8, 8, 10, 1, 3]
    assert "next.reward  float32" in cli("info", target)


def test_checkpoint_is_read_while_a_saver_has_its_lock(cli, processes, tmp_path):
    (rb := SharedReplayBuffer(8)).add({"n": 1})
    rb.dumps(tmp_path)

    def look():
        return processes.call(cli, "info", tmp_path, "--json")

    assert run_locked(tmp_path / ".trl_shared-lock", lambda: 0, "saving", look)["size"] == 1


def test_local_peek_needs_no_torch(processes):
    SharedReplayBuffer(8, name="run").add({"half": torch.tensor(1.5, dtype=torch.bfloat16)})
    program = """
        import sys, trl_shared.cli.main as m
        m.main(["peek", "run"])
        assert not {"torch", "ml_dtypes"} & set(sys.modules)
    """
    assert "half bfloat16 () 1.5 1.5" in " ".join(output_of(processes.program(program)).split())


def test_bad_targets(cli, tmp_path, monkeypatch):
    def refusal(*arguments):
        with pytest.raises(SystemExit) as ending:
            cli(*arguments)
        return str(ending.value)

    _counter, rb = SharedCounter(name="steps"), SharedReplayBuffer(8, name="run")
    assert "no folder and no address" in refusal("peek", tmp_path / "missing")
    assert "holds no buffer and no whole checkpoint" in refusal("info", tmp_path)
    assert "use info or peek" in refusal("top", tmp_path)
    assert "is a counter" in refusal("peek", "steps")
    assert "no rows" in refusal("peek", "run", "--image", tmp_path / "a.png")
    rb.add({"n": 1})
    assert "no key holds frames" in refusal("peek", "run", "--image", tmp_path / "a.png")
    assert "use .png" in refusal("peek", "run", "--image", tmp_path / "a")
    assert not os.listdir(tmp_path)
    rb.dumps(tmp_path)
    (tmp_path / "storage/n.memmap").write_bytes(bytes(8))
    assert "damaged" in refusal("peek", tmp_path)
    with trl_shared.rpc.serve(rb, 0) as server:
        monkeypatch.setenv("TRL_SHARED_TOKEN", "another")
        assert "refused the token" in refusal("peek", server.address)


@pytest.mark.slow
def test_address_with_no_server(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match="cannot be reached"):
            cli("info", unused.getsockname()[1])


def grey(n):
    return np.full((20, 24), 10 * n, np.uint8)


def rgb(n):
    return np.stack([grey(n), grey(0), grey(1)])


FRAMES = {
    "grey": (grey, {}),
    "one channel": (lambda n: grey(n)[None], {"compress": ["pixels"]}),
    "channels first": (rgb, {}),
    "channels last": (lambda n: rgb(n).transpose(1, 2, 0), {}),
    "alpha": (lambda n: np.stack([*rgb(n), grey(0) + 255], -1), {}),
    "floats": (lambda n: rgb(n) / 255, {}),
    "bfloat16": (lambda n: torch.tensor(grey(n) / 255, dtype=torch.bfloat16), {}),
    "stack": (lambda n: np.stack([grey(0)] * 3 + [grey(n)]), {}),
    "stack last": (lambda n: np.stack([grey(0)] * 3 + [grey(n)], -1), {}),
    "stack of three": (lambda n: np.stack([grey(0)] * 2 + [grey(n)]), {"dedup": {"pixels": -3}}),
    "stack of colours": (lambda n: np.stack([rgb(0), rgb(n)]), {}),
    "joined colours": (lambda n: np.concatenate([rgb(0), rgb(0), rgb(n)]), {}),
}
COLOURED = (
    "channels first",
    "channels last",
    "alpha",
    "floats",
    "stack of colours",
    "joined colours",
)


def colours(file, count):
    sheet = np.asarray(Image.open(file))
    return np.array([sheet[n // 8 * 22 + 10, n % 8 * 26 + 12] for n in range(count)])


@pytest.mark.parametrize("form", FRAMES)
def test_sheet_shows_the_newest_whole_episode(cli, tmp_path, form):
    frame, settings = FRAMES[form]
    rb, other = SharedReplayBuffer(99, name="run", **settings), trl_shared.attach("run")
    for n in range(23):
        rb.add(step(n, 10, pixels=frame(n)))
        other.add(step(n, 99, pixels=frame(25)))
    assert "10 of an episode's 10" in cli("peek", "run", "--image", tmp_path / "sheet.png")
    wanted = [[n, 0, 10] if form in COLOURED else [n] * 3 for n in range(100, 200, 10)]
    assert abs(colours(tmp_path / "sheet.png", 10) - wanted).max() <= (form == "bfloat16")


def test_sheet_thins_out_one_lane_of_rows_with_no_episodes(cli, target_of, tmp_path):
    rb = SharedReplayBuffer(400, name="run", ndim=2)
    frames = torch.arange(127, dtype=torch.uint8).view(127, 1, 1).expand(127, 20, 24)
    rb.extend(TensorDict(observation=torch.stack([frames, frames + 128]), batch_size=[2, 127]))
    found = cli("peek", target_of(rb), "--json", "--image", tmp_path / "sheet.png")["image"]
    assert (found["key"], found["frames"], found["steps"]) == (["observation"], 64, 127)
    assert colours(tmp_path / "sheet.png", 64)[:, 0].tolist() == list(range(0, 127, 2))


def test_queue_shows_only_the_rows_that_wait(cli, target_of):
    rb = SharedReplayBuffer(100, name="run", consume_after_n_samples=1)
    rb.extend({"x": np.arange(50)})
    rb.sample(45)
    found = cli("peek", target_of(rb), "--json")
    assert (found["size"], found["rows_read"], by_key(found)["x"]["min"]) == (5, 5, 45)

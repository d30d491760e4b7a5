"""The NumPy face uses the same buffers as the torch one, and needs no torch."""

import copy
import functools
import importlib.metadata
import itertools
import pickle
import subprocess
import textwrap
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer as PlainBuffer
from torchrl.data import TensorDictMaxValueWriter

import trl_shared
import trl_shared.numpy as shared
from tests.conftest import ROOT
from tests.processes import DEADLINE, is_asleep_on_a_futex, output_of, wait_for
from tests.replay.chats import rollout
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedStorage
from trl_shared.hogwild import SharedParameters

TOKEN = "t"


def rows(ids):
    ids = np.array(ids)
    return {"id": ids, "next": {"observation": ids[..., None] * np.arange(3, dtype=np.float32)}}


def ids_in(batch):
    assert np.array_equal(batch["next"]["observation"], rows(batch["id"])["next"]["observation"])
    return np.asarray(batch["id"]).tolist()


@pytest.mark.parametrize("first", ["numpy", "torch"])
def test_either_face_may_come_first(first):
    faces = {"numpy": shared.ReplayBuffer, "torch": SharedReplayBuffer}
    handles = [faces.pop(first)(8, name="run"), *(face(8, name="run") for face in faces.values())]
    for number, rb in enumerate(handles):
        assert rb.extend(rows([2 * number, 2 * number + 1])).tolist() == [
            2 * number,
            2 * number + 1,
        ]
    for rb in handles:
        batch = rb.sample(64)
        assert set(ids_in(batch)) == {0, 1, 2, 3}
        assert (ids_in(batch), batch["index_generation"].any()) == (batch["index"].tolist(), False)
    assert type(trl_shared.attach("run").sample(1)) is TensorDict
    assert handles[0].stats() == handles[1].stats()


def test_creators_fields_and_priority_key_count():
    sampler = SharedPrioritizedSampler(1, 1, 0, reduction="sum")
    learner = SharedReplayBuffer(
        4, name="run", fields=["id", "e"], priority_key="e", sampler=sampler
    )
    actor = shared.attach("run")
    actor.extend([(1, np.array([1.0, 2])), (2, np.zeros(2))])
    actor.add((3, np.array([6.0, 0])))
    batch = learner.sample(64)
    found = dict(zip(batch["id"].tolist(), batch["priority_weight"].tolist(), strict=True))
    assert found == {1: 1, 3: 0.5}
    with pytest.raises(ValueError, match="not negative"):
        actor.add((4, np.array([-1.0, 3])))


def test_environments_in_lanes():
    rb = shared.ReplayBuffer(12, ndim=2, name="run")
    assert rb.extend(rows([[1, 2], [11, 12]])).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert rb.add(rows([3, 13])).tolist() == [[2, 0], [2, 1]]
    assert trl_shared.attach("run")["id"].tolist() == [[1, 2, 3], [11, 12, 13]]
    batch = rb.sample(64)
    assert ids_in(batch) == (batch["index"] @ [1, 10] + 1).tolist()


def test_ragged_values_and_text():
    rb = shared.ReplayBuffer(4, name="run", ragged=["graph"], consume_after_n_samples=2)
    edges = [np.arange(4).reshape(2, 2), np.zeros((2, 0), int)]
    rb.extend({"graph": {"edges": edges}, "text": ["é", None]})
    batch = rb.sample(2)
    assert [part.tolist() for part in batch["graph"]["edges"]] == [[[0, 1], [2, 3]], [[], []]]
    assert batch["text"].tolist() == ["é", None]
    batch = shared.attach("run", ragged_as="padded", padding_value=-1).sample(2)
    assert batch["graph"]["edges"].tolist() == [[[0, 1], [2, 3]], [[-1, -1], [-1, -1]]]
    assert batch["lengths"]["graph"]["edges"].tolist() == [[2, 2], [2, 0]]


def test_torchs_containers_come_as_pythons():
    SharedReplayBuffer(1, name="chat", ragged=True).add(
        rollout(1).set_non_tensor("x", [torch.ones(1)])
    )
    batch = shared.attach("chat").sample(1)
    assert batch["tokens"]["full"][0].tolist() == rollout(1)["tokens"].full.tolist()
    assert [turn["role"] for turn in batch["history"]["prompt"][0]] == ["user", "assistant"]
    assert type(batch["x"][0][0]) is np.ndarray

    PlainBuffer(storage=SharedStorage(2, name="tuples")).add((torch.ones(2), [torch.zeros(1)]))
    first, (second,) = shared.attach("tuples").sample(3)
    assert (first.shape, second.shape) == ((3, 2), (3, 1))


def test_tensor_on_another_device_is_refused_with_its_remedy():
    with pytest.raises(TypeError, match=r"'id'.*Tensor\.cpu\(\)"):
        shared.ReplayBuffer(4).extend({"id": torch.ones(2, device="meta")})


def test_queue_waits_and_ends(processes):
    rb = shared.ReplayBuffer(4, consume_after_n_samples=1, batch_size=2)
    with pytest.raises(RuntimeError, match="wait=True"):
        rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)
    reader = processes.start(lambda: ids_in(rb.sample(wait=True, timeout=DEADLINE)))
    wait_for(lambda: is_asleep_on_a_futex(reader.pid))
    rb.extend(rows([1, 2, 3]))
    assert reader.result() == [1, 2]
    rb.shutdown()
    assert ids_in(rb.sample()) == [3]
    with pytest.raises(RuntimeError, match="shut down"):
        rb.sample(wait=True)


def test_copies_share_the_rows_and_no_random_stream(processes):
    rb = shared.ReplayBuffer(100, batch_size=20)
    pickle.loads(pickle.dumps(rb)).extend(rows(range(100)))
    draws = [processes.start(lambda: ids_in(rb.sample())).result() for _ in range(2)]
    assert draws[0] != draws[1]
    copy.deepcopy(rb).add(rows(7))
    assert rb.write_count == 100

    seeded = shared.ReplayBuffer(100, generator=np.random.default_rng(0))
    seeded.extend(rows(range(100)))
    assert ids_in(pickle.loads(pickle.dumps(seeded)).sample(20)) == ids_in(seeded.sample(20))


def test_pipelined_shards():
    buffers = [SharedReplayBuffer(50, dedup=["next_observation"]) for _ in range(2)]
    with (
        trl_shared.rpc.serve(buffers[0], 0, TOKEN) as one,
        trl_shared.rpc.serve(buffers[1], 0, TOKEN) as other,
    ):
        options = {"token": TOKEN, "transport": "network", "pipeline": True}
        for first in (0, 10):
            with shared.connect([one.address, other.address], **options) as rb:
                assert rb.extend(rows(range(first, first + 10))).tolist() == [-1] * 10
        assert list(map(len, buffers)) == [10, 10]
        with pickle.loads(
            pickle.dumps(shared.connect([one.address, other.address], **options))
        ) as rb:
            assert (set(ids_in(rb.sample(999))), rb.transport) == (set(range(20)), "network")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": None}, "takes no sampler.*SharedReplayBuffer"),
        ({"ragged_as": "jagged"}, '"padded" or "stack"'),
        ({"generator": 7}, "default_rng"),
        ({"batch_size": 0}, "batch_size"),
        ({"consume_after_n_samples": 1, "batch_size": 9}, "never fit"),
    ],
)
def test_refused_settings_make_nothing(options, message, shared_dir):
    with pytest.raises((TypeError, ValueError), match=message):
        shared.ReplayBuffer(8, name="run", **options)
    assert not list(Path(shared_dir).iterdir())


def test_rows_are_whole_beside_writers_that_are_killed(processes):
    rb = shared.ReplayBuffer(32, batch_size=16)

    def write():
        for first in itertools.count(0, 7):
            rb.extend(rows(range(first % 1000, first % 1000 + 7)), timeout=DEADLINE)

    def has_written(goal):
        ids_in(rb.sample(wait=True, timeout=DEADLINE))
        return rb.write_count > goal

    for _ in range(5):
        victim = processes.start(write)
        wait_for(functools.partial(has_written, rb.write_count + 5000))
        victim.kill()
    assert rb.write_count % 7 == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters(dtype):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(dtype)
    published = SharedParameters(module, name="policy")
    with trl_shared.rpc.serve(published, 0, TOKEN) as server:
        remote = shared.connect(server.address, token=TOKEN, kind="parameters", transport="network")
        for reader in (shared.Parameters("policy"), pickle.loads(pickle.dumps(remote))):
            before = reader.pull()[1]["0.weight"]
            assert reader.pull()[1]["0.weight"] is before
            module[0].weight.data += 1
            version, (found, arrays) = published.publish(module), reader.pull()
            assert (found, arrays.keys()) == (version, module.state_dict().keys())
            for name, tensor in module.state_dict().items():
                assert arrays[name].tolist() == tensor.tolist()
            assert not np.array_equal(before, arrays["0.weight"])
    SharedReplayBuffer(1, name="rows")
    with pytest.raises((TypeError, ValueError, FileExistsError), match="buffer"):
        shared.Parameters("rows")


def test_actor_in_an_environment_without_torch(tmp_path):
    """It has the packages that the docs name, and no others."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "trl_shared").symlink_to(ROOT / "trl_shared")
    assert "pip install numpy lz4 pyzmq\n" in (ROOT / "docs/without_torch.md").read_text()
    for name in ("numpy", "lz4", "pyzmq"):
        found = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {".."}:
            (packages / top).symlink_to(found.locate_file(top))

    source = """
        import importlib.util, sys
        import trl_shared.numpy as shared
        assert not importlib.util.find_spec("torch")
        _, weights = shared.Parameters("policy").pull()
        for rb in shared.attach("run"), shared.connect(sys.argv[1], token="t", transport="network"):
            rb.add({"bias": weights["bias"], "note": "hello"})
            print(rb.sample(4)["bias"].shape, rb.stats()["size"])
        from trl_shared.cli.main import main
        try:
            main(["save", "run", "saved"])
        except SystemExit as error:
            print("dependencies" in error.code)
    """
    rb = SharedReplayBuffer(4, name="run", compress=["bias"])
    SharedParameters(module := torch.nn.Linear(3, 2), name="policy")
    with trl_shared.rpc.serve(rb, 0, TOKEN) as server:
        command = [tmp_path / "env/bin/python", "-I", "-c", textwrap.dedent(source), server.address]
        output = subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert output.splitlines() == ["(4, 2) 1", "(4, 2) 2", "True"]
    assert torch.equal(rb["bias"], module.bias.expand(2, 2))


def test_jax(processes):
    """In a program of its own, as JAX's threads do not survive the other tests' forks."""
    source = """
        import sys
        import jax, jax.numpy as jnp
        import trl_shared.numpy as shared
        rb = shared.ReplayBuffer(8, name="run")
        rb.extend({"x": jnp.arange(6.0).reshape(2, 3), "half": jnp.full(2, 1.5, jnp.bfloat16)})
        rb.add({"x": jnp.arange(3), "half": 1.5})
        batch = jax.tree.map(jnp.asarray, rb.sample(4))
        total = jax.jit(lambda batch: batch["half"].sum())(batch)
        print(total.dtype, total, "torch" in sys.modules)
    """
    assert output_of(processes.program(source)).split() == ["bfloat16", "6", "False"]
    found = trl_shared.attach("run")[:]
    assert (found["half"].dtype, found["x"][2].tolist()) == (torch.bfloat16, [0, 1, 2])


class Tagged(shared.ReplayBuffer):
    pass


def test_copies_of_a_subclass_keep_its_state():
    (rb := Tagged(4)).tag = "mine"
    assert pickle.loads(pickle.dumps(rb)).tag == copy.deepcopy(rb).tag == "mine"


def test_row_that_ranks_too_low_has_no_index():
    SharedReplayBuffer(1, name="run", writer=TensorDictMaxValueWriter(rank_key="score"))
    assert [shared.attach("run").add({"score": score}) for score in (2.0, 1.0)] == [0, None]


def test_plain_buffers_server_gives_no_labels():
    (rb := PlainBuffer(storage=SharedStorage(4))).add(TensorDict({"index": torch.tensor(7)}))
    with (
        trl_shared.rpc.serve(rb, 0, TOKEN) as server,
        shared.connect(server.address, token=TOKEN) as remote,
    ):
        assert remote.sample(1) == {"index": 7}


def test_dtypes_that_only_one_library_has():
    with pytest.raises(TypeError, match="no dtype of numbers"):
        shared.ReplayBuffer(1, dtypes={"x": np.longdouble})
    (rb := SharedReplayBuffer(1)).add({"hash": 2**63})
    assert rb["hash"].tolist() == [2**63]
    module = torch.nn.Module()
    module.register_buffer("packed", torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    SharedParameters(module, name="policy")
    with pytest.raises(TypeError, match="NumPy has no float4"):
        shared.Parameters("policy").pull()

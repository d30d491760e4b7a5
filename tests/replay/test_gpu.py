"""Each job gives the same on a GPU as on the CPU, from data and indices that are on the GPU."""

import contextlib
import functools

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, lazy_stack
from tensordict.utils import is_non_tensor
from torchrl.data import (
    PrioritizedSampler,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
    TensorDictMaxValueWriter,
)
from torchrl.data.replay_buffers import (
    HERReplayBuffer,
    PromptGroupSampler,
    Sequence,
    StalenessAwareSampler,
    SubgoalTriplet,
)
from torchrl.envs.transforms import CatFrames, MultiStepTransform

from tests.replay import chats
from tests.replay.episodes import played
from tests.replay.rollouts import RAGGED, rollouts
from tests.replay.rows import batch, ids_in
from trl_shared import (
    NStep,
    SharedDataset,
    SharedPrioritizedSampler,
    SharedPrioritizedSliceSampler,
    SharedReplayBuffer,
    SharedSliceSampler,
    rpc,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
LABELS = {"index", "index_generation"}  # TorchRL too may leave these on the CPU


def values_in(data, device):
    """Plain Python values, having checked that each tensor is on that device."""
    if isinstance(data, torch.Tensor):
        assert device in (None, data.device.type)
        return data.dtype, [part.tolist() for part in (data.unbind() if data.is_nested else [data])]
    if is_non_tensor(data):
        return data.tolist()
    if isinstance(data, LazyStackedTensorDict | list | tuple):
        return [values_in(part, device) for part in data]
    if is_tensor_collection(data):
        return {k: values_in(v, None if k in LABELS else device) for k, v in data.items()}
    return data


@pytest.fixture(params=["shared memory", "address"])
def compare(request):
    """Runs `job(make, device)` on both devices. It yields what it reads."""

    def run(job, device):
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:

            def make(size, sampler=None, handle=None, **settings):
                generator = torch.Generator().manual_seed(0)
                own = {"device": device, "sampler": sampler, "generator": generator} | (
                    handle or {}
                )
                if request.param == "shared memory":
                    return SharedReplayBuffer(size, **settings, **own)
                server = stack.enter_context(rpc.serve(SharedReplayBuffer(size, **settings), 0))
                return rpc.connect(server.address, transport="network", **own)

            return [values_in(data, device) for data in job(make, device)]

    def compare(job):
        expected = run(job, "cpu")
        assert expected
        assert run(job, GPU) == expected

    return compare


def draws(rb, size):
    yield rb.sample(size)
    for prefetch in (0, 2):
        yield from rb.batches(size, prefetch=prefetch, num_batches=3)


def test_writes_and_edits(compare):
    def job(make, device):
        rb, index = make(16), torch.tensor([3, 0], device=device)
        rb.extend(batch(range(4)).to(device))
        rb.add(batch(4).to(device))
        rb.extend(list(batch([5, 6]).to(device)))
        rb.extend(lazy_stack([batch(7).to(device), batch(8).to(device)]))
        rb.extend(batch(range(9, 13)).to(device)[::2].to_dict())
        rb.extend(
            batch([13]).to(device).apply(lambda x: x.double() if x.is_floating_point() else x)
        )
        yield rb[:]
        rb[index] = batch([20, 21]).to(device)
        rb.set_at_("id", torch.tensor([22, 23], device=device), index + 1)
        rb[torch.arange(12, device=device) == 7] = batch([24]).to(device)
        rb["observation"] = torch.ones(12, 3, device=device, requires_grad=True) * 2
        yield from (rb[:], rb[index], rb[index[0]], rb["id"])
        read = rb.sample(4).to(device)
        patch = {"id": read["index"].flatten() + 50}
        rb.update_if_present(index=read["index"], generation=read["index_generation"], patch=patch)
        yield rb[:]

    compare(job)


@pytest.mark.parametrize(
    "settings",
    [{}, {"dedup": {"pixels": -3}}, {"compress": ["pixels"]}, {"consume_after_n_samples": 1}],
    ids=["plain", "dedup", "compress", "queue"],
)
def test_frames_text_and_odd_dtypes(compare, settings):
    def job(make, device):
        frames = torch.randint(256, (34, 6, 6), dtype=torch.uint8).to(device)
        data = TensorDict(
            pixels=frames.unfold(0, 3, 1).permute(0, 3, 1, 2),
            half=torch.rand(32).bfloat16().to(device),
            none=torch.ones(32, 0, device=device),
            batch_size=[32],
        )
        if "dedup" in settings:
            data["text"] = "é"
        (rb := make(32, **settings)).extend(data)
        yield from draws(rb, 4)

    compare(job)


@pytest.mark.parametrize(
    "sampler",
    [
        SamplerWithoutReplacement,
        functools.partial(SliceSampler, slice_len=3),
        functools.partial(SharedSliceSampler, 12, strict_length=False, pad_output=True),
        functools.partial(SharedSliceSampler, 3, output_layout="batch_time"),
        functools.partial(SliceSamplerWithoutReplacement, slice_len=3),
        functools.partial(StreamingSliceSampler, slice_len=3),
        functools.partial(PromptGroupSampler, samples_per_group=2, group_key="who"),
        functools.partial(StalenessAwareSampler, version_key="step"),
    ],
    ids=lambda sampler: getattr(sampler, "func", sampler).__name__,
)
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_samplers(compare, sampler):
    def job(make, device):
        (rb := make(300, sampler())).extend(played(0, 0, 300).to(device))
        yield from draws(rb, 12)

    compare(job)


@pytest.mark.parametrize(
    "sampler",
    [
        SharedPrioritizedSampler,
        functools.partial(PrioritizedSampler, 60, 0.7, 0.5),
        functools.partial(SharedPrioritizedSliceSampler, slice_len=3),
    ],
    ids=["ours", "stock", "slices"],
)
def test_priorities(compare, sampler):
    def job(make, device):
        rb, data = make(60, sampler()), played(0, 0, 60).to(device)
        rb.extend(data.set("td_error", data["step"] + 1.0))
        yield (read := rb.sample(12))
        rb.update_tensordict_priority(read.to(device).set("td_error", read["step"] * 9.0))
        rb.update_priority(torch.arange(2, device=device), torch.full((2,), 99.0, device=device))
        yield from draws(rb, 12)

    compare(job)


@pytest.mark.parametrize(
    "handle",
    [
        lambda: {"sample_unit": Sequence(3, burn_in=2)},
        lambda: {"sample_unit": SubgoalTriplet()},
        lambda: {"sample_unit": NStep(3, 0.5)},
        lambda: {"transform": MultiStepTransform(3, 0.5)},
        lambda: {
            "transform": CatFrames(2, -1, in_keys=["observation"]),
            "sampler": SliceSampler(slice_len=3),
        },
        lambda: {"prefetch": 2, "batch_size": 6},
    ],
    ids=["sequence", "triplet", "n steps", "written n steps", "frames", "prefetch"],
)
def test_units_and_transforms(compare, handle):
    def job(make, device):
        (rb := make(60, handle=handle())).extend(played(0, 0, 60).to(device))
        yield from [rb.sample(6)] if rb._prefetch else draws(rb, 6)

    compare(job)


def test_hindsight_ensembles_episodes_and_ranking(compare):
    def job(make, device):
        (rb := make(60)).extend(data := played(0, 0, 60).to(device))
        own = {"storage": rb.storage, "generator": torch.Generator().manual_seed(0)}
        yield HERReplayBuffer(lambda rows: rows["desired_goal"] + 1, **own).sample(8)
        yield ReplayBufferEnsemble(rb, rb, sample_from_all=True).sample(8).exclude("index")
        best = SharedReplayBuffer(4, writer=TensorDictMaxValueWriter("step"), device=device)
        best.extend(data[:9])
        best.add(data[16])
        yield best[:]

    compare(job)


@pytest.mark.parametrize("form", ["stack", "padded", "jagged"])
def test_tensors_of_varying_size(compare, form):
    def job(make, device):
        rb = make(16, ragged=RAGGED, handle={"ragged_as": form})
        rb.extend(rollouts(range(1, 9)).to(device))
        rb.add(rollouts([9]).to(device)[0])
        if form != "padded":
            rb.extend(rb[:3])
        yield from (rb[:], rb[2], *draws(rb, 4))
        yield rb.sample(max_tokens=30, length_key="tokens")

    compare(job)


def test_conversations(compare):
    def job(make, device):
        rb = make(8, ragged=True)
        rb.extend(lazy_stack([chats.rollout(number) for number in range(5)]).to(device))
        for data in draws(rb, 3):
            yield [(row["query"], row["tokens"].full, row["history"].full.content) for row in data]

    compare(job)


def test_dataset_takes_rows_and_indices_on_a_gpu():
    data = batch(range(5)).to(GPU)
    dataset = SharedDataset.create(lambda: data, name="offline")
    assert ids_in(dataset[torch.tensor([4, 1], device=GPU)]) == [4, 1]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_what_a_transform_makes_on_the_gpu_is_ready_on_the_takers_stream(prefetch):
    def slowly(data):
        ids = data["id"].to(GPU)
        torch.cuda._sleep(10**7)
        return data.clear_device_().set("double", ids * 2)  # so that no later copy waits for it

    rb = SharedReplayBuffer(1000, batch_size=64, transform=slowly)
    rb.extend(batch(range(1000)))
    with torch.cuda.stream(torch.cuda.Stream()):
        kept = [data.clone() for data in rb.batches(device=GPU, prefetch=prefetch, num_batches=30)]
    torch.cuda.synchronize()
    assert all(torch.equal(data["double"], data["id"] * 2) for data in kept)


def test_batches_feed_a_cuda_graph():
    (rb := SharedReplayBuffer(1000, batch_size=64)).extend(batch(range(1000)))
    graph, static = torch.cuda.CUDAGraph(), torch.zeros(64, 3, device=GPU)
    batches = rb.batches(device=GPU, num_batches=20)
    next(batches)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        negated = -static
    for data in batches:
        static.copy_(data["observation"])
        graph.replay()
        assert torch.equal(negated, data["next", "observation"])

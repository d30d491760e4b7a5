"""A torch that has dropped one of the private names is only slower."""

import pytest
import torch

from tests.processes import output_of
from trl_shared.tensors.torch_private import Offsets


@pytest.mark.parametrize(
    "name",
    [
        "_C._dynamo.guards._reinterpret_tensor",
        "_C._dynamo.guards._empty_strided_cpu",
        "_C._storage_Use_Count",
    ],
)
def test_large_samples_are_right_without(processes, name):
    program = f"""
        import torch, torchrl.data
        del torch.{name}
        from trl_shared import SharedReplayBuffer
        rb = SharedReplayBuffer(10)
        rb.extend({{"x": torch.arange(10.0)[:, None].expand(10, 20_000)}})
        samples = [rb.sample(8) for _ in range(5)]
        print(all((sample["x"].T == sample["index"]).all() for sample in samples))
    """
    assert output_of(processes.program(program, warm=True)) == "True\n"


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 3, 2), (7, 0), (2, 7), (2, 7, 3)])
def test_jagged_tensor_is_what_torch_would_make(shape, inference):
    def traits(nested):
        views = nested.values().tolist(), [part.tolist() for part in (nested * 2).unbind()]
        form = nested.shape, nested.stride(), nested.dtype, nested.layout, nested.is_inference()
        lengths = nested._get_min_seqlen(), nested._get_max_seqlen()
        return (
            type(nested),
            sorted(vars(nested)),
            torch._C._dispatch_keys(nested),
            form,
            lengths,
            views,
        )

    with torch.inference_mode(inference):
        values, offsets = torch.rand(shape), torch.tensor([0, 2, 2, 7])
        dim = 1 + shape.index(7)
        ours = Offsets(offsets).jagged(values, dim, 0, 5)
        theirs = torch.nested.nested_tensor_from_jagged(values, offsets, None, dim, 0, 5)
        assert traits(ours) == traits(theirs)
        assert torch.equal((ours + theirs).values(), 2 * values)

"""A torch that has dropped one of the private names is only slower."""

import pytest

from tests.processes import output_of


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

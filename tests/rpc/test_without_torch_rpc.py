"""Some builds of torch have no RPC."""

import pytest

from tests.processes import output_of


@pytest.mark.slow
def test_an_address_works_and_a_group_is_refused(processes):
    program = """
        import sys, pytest, torch, trl_shared

        rb = trl_shared.SharedReplayBuffer(8)
        del torch._C._rpc_init
        for module in ("torch._C._distributed_rpc", "torch.distributed.rpc.internal"):
            sys.modules[module] = None
        with trl_shared.rpc.serve(rb, 0) as server:
            trl_shared.rpc.connect(server.address, transport="network").add({"reward": 1.0})
        for call in (lambda: trl_shared.rpc.serve(rb), lambda: trl_shared.rpc.connect(worker="a")):
            with pytest.raises(ConnectionError, match="has no torch.distributed.rpc; give"):
                call()
        print(len(rb))
    """
    assert output_of(processes.program(program)) == "1\n"

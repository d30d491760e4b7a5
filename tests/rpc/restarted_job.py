"""Run by torchrun, whose first attempt loses its buffer node. A DDP group works beside RPC."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import rpc

import trl_shared

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
acknowledged = Path(sys.argv[1])

rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
dist.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()

if rank == 0:
    with trl_shared.rpc.serve(trl_shared.SharedReplayBuffer(10_000, name="run")) as server:
        server.wait(60)
else:
    rb = trl_shared.rpc.connect(worker="worker0", transport="network")
    if attempt == 0:
        node = rpc.rpc_sync("worker0", os.getpid)
        for row in range(10_000):
            rb.add({"row": row})
            with acknowledged.open("a") as file:
                print(row, file=file)
            if row == 50:
                os.kill(node, signal.SIGKILL)
    print("kept", rb["row"].tolist())
    rb.shutdown()
rpc.shutdown()
dist.destroy_process_group()

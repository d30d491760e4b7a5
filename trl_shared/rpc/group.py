"""The transport for a `torch.distributed.rpc` group. It carries frames, and does nothing else."""

import os
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_rpc import _is_current_rpc_agent_set
from torch.distributed import rpc

from trl_shared.rpc.directory import Directory
from trl_shared.rpc.frames import Frame, Unsent

# What this worker serves. There is one agent in a process, for its whole life.
directory = Directory()

_SLACK = 1.0  # seconds that we give the agent to report a timeout of its own
_Carried = tuple[bytes, Tensor | None]

_has_parents_agent = False


def _after_fork() -> None:
    global _has_parents_agent
    _has_parents_agent = _is_current_rpc_agent_set()


os.register_at_fork(after_in_child=_after_fork)


def check_member() -> None:
    if _has_parents_agent:
        raise Unsent(
            "a forked child cannot use its parent's torch RPC group, and the buffer is not in this "
            "machine's shared memory; call the buffer from the parent, with threads or prefetch= "
            "(and num_workers=0), or start this process as a member of the group"
        )
    if not _is_current_rpc_agent_set():
        raise Unsent(
            "this process is in no torch RPC group; start it with torchrun and call "
            "torch.distributed.rpc.init_rpc first. On the buffer's own machine, "
            "trl_shared.attach(name) needs no group"
        )


@dataclass(frozen=True)
class GroupLink:
    worker: str

    def __str__(self) -> str:
        return f"worker {self.worker!r}"

    def call(self, frame: Frame, timeout: float, may_wait: bool) -> Frame:
        check_member()
        answered = threading.Lock()
        answered.acquire()
        handler = _answer_later if may_wait else _answer
        try:
            future = rpc.rpc_async(self.worker, handler, _carried(frame), timeout=timeout)
        except RuntimeError as error:
            raise Unsent(f"{self} is not in this torch RPC group ({error})") from None
        future.add_done_callback(lambda _: answered.release())  # future.wait() ignores Ctrl-C
        try:
            if answered.acquire(timeout=timeout + _SLACK):
                return _frame(*future.wait())
        except RuntimeError as error:
            if "RPC ran for more than set timeout" not in str(error):
                raise ConnectionError(
                    f"{self} has died or cannot be reached ({error}); torch RPC never connects "
                    "again, so restart the group"
                ) from None
        raise TimeoutError(
            f"{self} did not answer within {timeout:.3g} s; is it paused or cut off?"
        )


def _carried(frame: Frame) -> _Carried:
    header, payload = frame
    return header, None if payload is None else torch.from_numpy(payload)


def _frame(header: bytes, tensor: Tensor | None) -> Frame:
    return header, None if tensor is None else tensor.numpy()


def _answer(header: bytes, tensor: Tensor | None) -> _Carried:
    return _carried(directory.answer(_frame(header, tensor)))


@rpc.functions.async_execution
def _answer_later(header: bytes, tensor: Tensor | None) -> Any:
    """The agent's thread is free again at once, however long the request waits."""
    future: torch.futures.Future[_Carried] = torch.futures.Future()
    directory.answer_later(_frame(header, tensor), lambda reply: future.set_result(_carried(reply)))
    return future

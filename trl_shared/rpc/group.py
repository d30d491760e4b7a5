"""The transport for a `torch.distributed.rpc` group. It carries frames, and does nothing else."""

import os
import pickle
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import rpc
from torch.distributed.rpc.functions import async_execution

from trl_shared.net.frames import Frame, Into, Payload, Unsent
from trl_shared.net.server.router import Router
from trl_shared.ring.packed import Pieces, joined
from trl_shared.runtime.deadline import Deadline
from trl_shared.runtime.hooks import at_exit

_HAS_RPC = rpc.is_available()

# What this worker serves. There is one agent in a process, for its whole life.
router = Router()

_SLACK = 1.0  # seconds that we give the agent to report a timeout of its own
# A tensor takes a channel of its own, with a handshake. Below this, copying it twice is quicker.
_INLINE_BYTES = 256 << 10
_Carried = tuple[bytes, Tensor | bytes | None]

_has_parents_agent = _is_leaving = False
_callers: set[int] = set()  # the threads that may be inside torch RPC


def _is_in_group() -> bool:
    try:
        return _HAS_RPC and bool(rpc.get_worker_info())
    except RuntimeError:
        return False


def _after_fork() -> None:
    global _has_parents_agent
    _has_parents_agent = _is_in_group()


os.register_at_fork(after_in_child=_after_fork)


@at_exit
def _leave() -> None:
    """Python aborts if a thread comes back from the agent's code while it ends."""
    global _is_leaving
    if _is_in_group() and not _has_parents_agent:
        _is_leaving = True
        rpc.shutdown(graceful=False)
        Deadline(_SLACK).poll(lambda: _callers <= {threading.get_ident()})


def check_no_secrets(token: str | None, encrypt: bool) -> None:
    if token is not None or encrypt:
        raise ValueError("torch RPC has no token and no encryption; for those, use an address")


def name_of(worker: Any) -> Any:
    """Of a `WorkerInfo`; anything else as it is."""
    return getattr(worker, "name", worker)


def check_member() -> None:
    if not _HAS_RPC:
        raise Unsent(
            "this build of torch has no torch.distributed.rpc; give serve and connect an address, "
            'such as "10.0.0.1:29500"'
        )
    if _has_parents_agent:
        raise Unsent(
            "a forked child cannot use its parent's torch RPC group, and the buffer is not in this "
            "machine's shared memory; call the buffer from the parent, with threads or prefetch= "
            "(and num_workers=0), or start this process as a member of the group"
        )
    if not _is_in_group():
        raise Unsent(
            "this process is in no torch RPC group; start it with torchrun and call "
            "torch.distributed.rpc.init_rpc first, or serve on an address. On the buffer's own "
            "machine, trl_shared.attach(name) needs no group"
        )


@dataclass
class GroupLink:
    worker: str
    reconnects = can_begin = False

    def begin(self, header: bytes, size: int, into: Pieces, owner: object) -> None:
        """The agent's threads need the GIL for each reply."""

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return f"worker {self.worker!r}"

    def call(
        self, header: bytes, payload: Payload, into: Into, timeout: float, may_wait: bool
    ) -> Frame:
        try:
            _callers.add(threading.get_ident())
            if _is_leaving:
                raise Unsent("this process is ending, and has left its torch RPC group")
            return self._exchange((header, joined(payload)), into, timeout, may_wait)
        finally:
            _callers.discard(threading.get_ident())

    def _exchange(self, frame: Frame, into: Into, timeout: float, may_wait: bool) -> Frame:
        if _has_parents_agent or not _HAS_RPC:  # any other cause makes the sending fail
            check_member()
        answered = threading.Lock()
        answered.acquire()
        handler = _answer_later if may_wait else _answer
        try:
            future = _send(self.worker, handler, _carried(frame), timeout)
        except RuntimeError as error:
            check_member()
            raise Unsent(f"{self} is not in this torch RPC group ({error})") from None
        future.add_done_callback(lambda _: answered.release())  # future.wait() ignores Ctrl-C
        if into:
            into()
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


def _send(worker: str, handler: Any, arguments: _Carried, timeout: float) -> Any:
    """`rpc.rpc_async`, without its look-ups for TorchScript and the profiler if torch allows."""
    try:
        internal, invoke = rpc.internal, vars(rpc)["_invoke_rpc_python_udf"]
        serialize, udf = internal._internal_rpc_pickler.serialize, internal.PythonUDF
    except (AttributeError, KeyError):
        return rpc.rpc_async(worker, handler, arguments, timeout=timeout)
    request = udf(handler, arguments, {})
    has_tensor = type(arguments[1]) is Tensor  # which alone needs torch's slower pickler
    call, tensors = serialize(request) if has_tensor else (pickle.dumps(request), [])
    return invoke(rpc.get_worker_info(worker), call, tensors, timeout, handler is _answer_later)


def _carried(frame: Frame) -> _Carried:
    header, payload = frame
    if payload is None:
        return header, None
    return header, payload.tobytes() if payload.size < _INLINE_BYTES else torch.from_numpy(payload)


def _frame(header: bytes, payload: Tensor | bytes | None) -> Frame:
    if isinstance(payload, bytes):
        return header, np.frombuffer(payload, np.uint8)
    return header, None if payload is None else payload.numpy()


def _answer(header: bytes, payload: Tensor | bytes | None) -> _Carried:
    return _carried(router.answer(_frame(header, payload)))


@async_execution
def _answer_later(header: bytes, payload: Tensor | bytes | None) -> Any:
    """The agent's thread is free again at once, however long the request waits."""
    future: torch.futures.Future[_Carried] = torch.futures.Future()
    router.answer_later(_frame(header, payload), lambda reply: future.set_result(_carried(reply)))
    return future

"""What a `ReplayBufferEnsemble` becomes when any of its members is shared.

TorchRL's has each member choose indices, and reads them later, when a writer may have replaced
their rows. Here each member draws and reads in one step.
"""

import copy
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import is_tensor_collection
from torchrl.data import ReplayBuffer, ReplayBufferEnsemble

from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.compat.torchrl_private import dispatch_to_tensordict, pin_memory_output
from trl_shared.replay.engine import drawing, sampling
from trl_shared.ring.errors import ShutDown
from trl_shared.runtime.deadline import Deadline


class _Member:
    """Stands in for a member's sampler during one draw, and keeps the rows that it chose."""

    def __init__(self, buffer: Any, keeps_generations: bool) -> None:
        self._buffer, self._keeps_generations = buffer, keeps_generations
        self._drawn: list[Any] = []

    def _sampleable_count(self, storage: Any, batch_size: int) -> Any:
        if not isinstance(buffer := self._buffer, SharedBuffer):
            return buffer._sampler._sampleable_count(storage, batch_size)
        return len(buffer) if buffer.can_sample(batch_size) else 0

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        if isinstance(buffer := self._buffer, SharedBuffer):
            data, info, _ = drawing.draw_rows(buffer, batch_size)
            data, index = storage._on_device(data), info.pop("index")
        else:
            index, info = buffer._sampler.sample(storage, batch_size)
            data = storage.get(index)
            if self._keeps_generations:
                info["index_generation"] = buffer._writer.generations_of(index)
        if not self._keeps_generations:
            info.pop("index_generation", None)
        self._drawn.append(data)
        return index, info

    def shares(self, count: int) -> list[Any]:
        """What was drawn, for each of the `count` times that this member was chosen."""
        if len(self._drawn) == count:
            return self._drawn
        return list(torch.cat(self._drawn).chunk(count))


class _Drawing(ReplayBuffer):
    """It comes after `ReplayBufferEnsemble`, whose `_sample` lays the info out."""

    @pin_memory_output
    def _sample(self, batch_size: int) -> tuple[Any, Any]:
        members = [_Member(member, self._writer.tracks_generations) for member in self._rbs]
        with self._replay_lock:
            sampler = copy.copy(self._sampler)
            sampler._samplers = members
            index, info = sampler.sample(self._storage, batch_size)
        info["index"], numbers = index, index["buffer_ids"].tolist()
        shares = {n: iter(members[n].shares(numbers.count(n))) for n in set(numbers)}
        transforms = self._storage._transforms or [None] * len(members)
        data = self._collate_fn([(n, _apply(transforms[n], next(shares[n]))) for n in numbers])
        return _apply(self._transform, data), info


def _apply(transform: Any, data: Any) -> Any:
    if transform is None:
        return data
    with dispatch_to_tensordict(is_tensor_collection(data)):
        return transform(data)


class SharedEnsemble(ReplayBufferEnsemble, _Drawing):
    def set_rng(self, generator: torch.Generator | None) -> None:
        """With no generator, a shared member keeps the one that sets its handle apart."""
        self._rng = self._storage._rng_private = self._sampler._rng_private = generator
        for member in self._rbs:
            if generator is not None or not isinstance(member, SharedBuffer):
                member.set_rng(generator)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """It polls, as the rows may come to any member, from any process."""
        size, deadline = sampling.size_of_batch(self, min_items), Deadline(timeout)
        sampler = copy.copy(self._sampler)
        sampler._samplers = [
            SimpleNamespace(can_sample=lambda _, count, member=member: member.can_sample(count))
            for member in self._rbs
        ]
        shared = [member for member in self._rbs if isinstance(member, SharedBuffer)]
        while not sampler.can_sample(self._storage, size):
            if not any(member.is_alive for member in shared):
                raise ShutDown()
            if (cancel_event and cancel_event.is_set()) or not (seconds := deadline.interval()):
                return False
            time.sleep(seconds)
        return True

    def end_streams(self, **keys: Any) -> None:
        """Shared members begin new streams, which needs no change to their rows."""
        private = [member for member in self._rbs if not isinstance(member, SharedBuffer)]
        if private:
            ReplayBufferEnsemble(*private).end_streams(**keys)
        for member in self._rbs:
            if isinstance(member, SharedBuffer):
                member.end_streams()

    def dumps(self, path: Any) -> None:
        """Each member saves to a folder of its own, named by its number."""
        for number, member in enumerate(self._rbs):
            member.dumps(Path(path, str(number)))

    def loads(self, path: Any) -> None:
        for number, member in enumerate(self._rbs):
            member.loads(Path(path, str(number)))

    def state_dict(self) -> dict[str, Any]:
        return {str(number): member.state_dict() for number, member in enumerate(self._rbs)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for number, member in enumerate(self._rbs):
            member.load_state_dict(state_dict[str(number)])

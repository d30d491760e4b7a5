"""What TorchRL's prioritized, rate-limited and hindsight buffers become on a `SharedStorage`.

Our methods come first, so all that is left of each stock class is its constructor and its names.
"""

from typing import Any

from torchrl.data.replay_buffers import (
    HERReplayBuffer,
    PrioritizedReplayBuffer,
    RateLimitedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
)

from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.engine import copies, drawing
from trl_shared.replay.engine.engine import Engine
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.replay.units.hindsight import GOALS, Goals, relabel


class SharedPrioritizedBuffer(SharedBuffer, PrioritizedReplayBuffer):
    pass


class SharedTensorDictPrioritizedBuffer(SharedTensorDictBuffer, TensorDictPrioritizedReplayBuffer):
    pass


class SharedRateLimitedBuffer(SharedBuffer, RateLimitedReplayBuffer):
    _requires_shared_state = False

    @property
    def samples_per_insert(self) -> float:
        ratio: float = self.__dict__["samples_per_insert"]
        return ratio

    @samples_per_insert.setter
    def samples_per_insert(self, ratio: float) -> None:
        if self.__dict__.setdefault("samples_per_insert", ratio) != ratio:
            raise AttributeError(
                "the ratio applies to all processes; for another, make a new buffer"
            )


class SharedHERReplayBuffer(SharedTensorDictBuffer, HERReplayBuffer):
    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        engine = self._trl_shared
        if engine.goals is None or engine.goals.settings != Goals.settings_of(self):
            engine.goals = Goals(self)
        data, info = drawing.sample(self, batch_size)
        if (goals := info.pop(GOALS, None)) is not None:
            relabel(self, data, self._storage._on_device(goals))
        return data, info


def take_over(buffer: Any) -> None:
    """For a stock buffer that has just been given a shared class, before its parts are made."""
    buffer._trl_shared = Engine()
    copies.renew_locks(buffer)  # drops those of shared=True
    is_prioritized = isinstance(buffer, PrioritizedReplayBuffer | TensorDictPrioritizedReplayBuffer)
    # With sync=False the learner keeps the sampler to itself, as stock ones cannot be shared.
    if is_prioritized and not buffer._sync:
        buffer._init_sampler = buffer._prioritized_sampler
        buffer._sync, buffer._prioritized_sampler = True, None
    if isinstance(buffer, RateLimitedReplayBuffer):
        buffer._trl_shared.rate = buffer.samples_per_insert, None, None
        buffer._reserved_sample_count_value = buffer._sample_wait_count_value = 0  # not locked ones

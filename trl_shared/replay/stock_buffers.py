"""What TorchRL's prioritized and rate-limited buffers become on a `SharedStorage`.

Our methods come first, so all that is left of each stock class is its constructor and its names.
"""

from typing import Any

from torchrl.data.replay_buffers import (
    PrioritizedReplayBuffer,
    RateLimitedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
)

from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.ring.limits import Limit


class _Synchronous(SharedBuffer):
    def _take_over(self) -> None:
        # With sync=False the learner keeps the sampler to itself, as stock ones cannot be shared.
        if not self._sync:  # type: ignore[has-type]
            self._init_sampler = self._prioritized_sampler  # type: ignore[has-type]
            self._sync, self._prioritized_sampler = True, None
        super()._take_over()


class SharedPrioritizedBuffer(_Synchronous, PrioritizedReplayBuffer):
    pass


class SharedTensorDictPrioritizedBuffer(
    _Synchronous, SharedTensorDictBuffer, TensorDictPrioritizedReplayBuffer
):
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
            raise AttributeError("the ratio binds every process; for another, make a new buffer")

    def _take_over(self) -> None:
        self._reserved_sample_count_value = self._sample_wait_count_value = 0  # not locked ones
        super()._take_over()

    def _wanted_limit(self, settings: Any) -> Limit:
        return Limit.checked(settings, self.samples_per_insert, queue_size=self._wants_queue())

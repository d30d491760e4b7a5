"""The steps that `MultiStepTransform`s hold back until later ones give their returns."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs.transforms import MultiStepTransform

from trl_shared.replay.transforms.step_boundaries import id_changes
from trl_shared.tensors.threads import on_one_thread


class MultiStepState:
    """Kept apart from the transforms, as they belong to one stream: one thread of one handle."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._lock = threading.RLock()

    @property
    def held(self) -> dict[int, Any]:
        """By the transform's place among those of its kind."""
        return getattr(self._local, "held", {})

    @held.setter
    def held(self, tails: dict[int, Any]) -> None:
        self._local.held = tails

    def run(
        self, transform: Any, inverse: Callable[[Any], Any], data: Any
    ) -> tuple[Any, dict[int, Any]]:
        """What `inverse` returns, and the tails to hold once that is written (G5)."""
        if not (steps := multi_steps(transform)):
            return inverse(data), {}
        _warn_of_several_environments(data, steps[0].done_key)
        with self._lock:
            try:
                for place, step in enumerate(steps):
                    step._buffer = self.held.get(place)
                data = inverse(data)
                # A tail is a view of the caller's batch, and collectors use theirs again.
                tails = {p: s._buffer.clone() for p, s in enumerate(steps) if s._buffer is not None}
            finally:
                for step in steps:
                    step._buffer = None
        return data, tails


def multi_steps(transform: Any) -> list[Any]:
    return [step for step in transform.modules() if isinstance(step, MultiStepTransform)]


def _warn_of_several_environments(data: Any, done_key: Any) -> None:
    def is_mixed() -> bool:
        changes, done = id_changes(data), data.get(("next", done_key), None)
        if changes is None or done is None:
            return False
        return bool((changes & ~done.reshape(*data.shape, -1).bool().any(-1)[..., :-1]).any())

    if isinstance(data, TensorDictBase) and data.shape.numel() > 1 and on_one_thread(is_mixed):
        warnings.warn(
            "MultiStepTransform takes a batch for consecutive steps, but its trajectory id changes "
            "with no done flag, so the returns will mix episodes; write several environments as "
            "[envs, time] to a storage with ndim=2",
            stacklevel=2,
        )

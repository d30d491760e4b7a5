"""The steps that `MultiStepTransform`s hold back until later ones give their returns."""

import threading
from collections.abc import Callable
from typing import Any

from torchrl.envs.transforms import MultiStepTransform


class Tails:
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

    def run(self, transform: Any, inverse: Callable[[], Any]) -> tuple[Any, dict[int, Any]]:
        """What `inverse` returns, and the tails to hold once that is written (G5)."""
        if not (steps := multi_steps(transform)):
            return inverse(), {}
        with self._lock:
            try:
                for place, step in enumerate(steps):
                    step._buffer = self.held.get(place)
                data = inverse()
                # A tail is a view of the caller's batch, and collectors use theirs again.
                tails = {p: s._buffer.clone() for p, s in enumerate(steps) if s._buffer is not None}
            finally:
                for step in steps:
                    step._buffer = None
        return data, tails


def multi_steps(transform: Any) -> list[Any]:
    return [step for step in transform.modules() if isinstance(step, MultiStepTransform)]

"""A replay buffer for the off-policy algorithms of Stable-Baselines3."""

from trl_shared.sb3.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]


def __dir__() -> list[str]:
    return __all__

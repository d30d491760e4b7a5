"""The same buffers and weights for processes without torch."""

from trl_shared.numpy.buffer import ReplayBuffer, attach
from trl_shared.numpy.connecting import connect
from trl_shared.numpy.parameters import Parameters

__all__ = ["Parameters", "ReplayBuffer", "attach", "connect"]


def __dir__() -> list[str]:
    return __all__

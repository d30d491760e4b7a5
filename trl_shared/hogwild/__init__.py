"""What processes share beside a buffer: an optimizer, a count, and a network's weights."""

from trl_shared.hogwild.counter import SharedCounter
from trl_shared.hogwild.optimizers import SharedAdam, SharedRMSprop
from trl_shared.hogwild.parameters import SharedParameters

__all__ = ["SharedAdam", "SharedCounter", "SharedParameters", "SharedRMSprop"]


def __dir__() -> list[str]:
    return __all__

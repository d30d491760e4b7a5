"""Writes the transitions of Gymnasium's environments. It imports no torch."""

from trl_shared.gym.record import Record

__all__ = ["Record"]


def __dir__() -> list[str]:
    return __all__

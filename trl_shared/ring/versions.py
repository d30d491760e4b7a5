"""A ring of parameters: each row is a version, and its ticket is that version's number."""

import numpy as np

from trl_shared.ring.interface import Ring
from trl_shared.ring.schema import Settings

# With two, a pull that one publish overtakes need not start again.
SETTINGS = Settings(2)


def latest(ring: Ring) -> int:
    return ring.state().cursor - 1


def read(ring: Ring, version: int, addresses: list[int]) -> int:
    """Copies that version, or one that has replaced it, and returns which."""
    places = np.array([version % SETTINGS.max_size, 0])
    ring.read(slot := places.ctypes.data, 1, addresses, slot + places.itemsize)
    return int(places[1] * SETTINGS.max_size + places[0])

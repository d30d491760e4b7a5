"""The ring after one operation."""

from typing import NamedTuple


class State(NamedTuple):
    operation: int  # how many have been committed
    floor: int
    cursor: int
    written: int
    restarts: int
    shut_down: int  # over several shards, how many are
    inserted: int  # rows appended since the last restart
    taken: int  # transitions claimed since then, under a limit

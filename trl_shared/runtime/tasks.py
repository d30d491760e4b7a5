"""Waits for the extension's tasks, in a way that answers Ctrl-C (G8)."""

import math
import time

from trl_shared._native import core


def outcome_of(task: object, end: float = math.inf) -> int:
    """`core.BLOCKED` if it has not ended by then."""
    while (outcome := core.finish(task)) == core.BLOCKED and time.monotonic() < end:
        pass
    return outcome

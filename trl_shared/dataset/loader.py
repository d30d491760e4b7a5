"""Tells how the DataLoader that is fetching a batch will collate it."""

import inspect

from torch.utils.data import default_collate


def is_collated_by_default() -> bool:
    """A DataLoader does not tell its dataset, so only the call stack can."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            return getattr(frame.f_locals.get("self"), "collate_fn", None) is default_collate
    return False

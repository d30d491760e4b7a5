"""Lets objects renew what a forked child must not inherit."""

import contextlib
import os
import weakref
from typing import Protocol


class _Forkable(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakValueDictionary[int, _Forkable] = weakref.WeakValueDictionary()


def renew_after_fork(instance: _Forkable) -> None:
    """Calls `instance._after_fork()` in every forked child, for as long as `instance` lives."""
    _watched[id(instance)] = instance


def _renew_all() -> None:
    """Runs every hook, the oldest first, even if some raise. Python then prints their errors."""
    with contextlib.ExitStack() as hooks:
        for instance in reversed(list(_watched.values())):
            hooks.callback(instance._after_fork)


os.register_at_fork(after_in_child=_renew_all)

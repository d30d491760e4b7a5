"""Hooks that run in a forked child, and when a process exits normally."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing import util
from operator import methodcaller
from typing import Any

_hooks: list[Callable[[], None]] = []


def at_exit(hook: Callable[[], None]) -> None:
    """Runs `hook` once this process's threads and children have ended, the newest hook first.

    Unlike `atexit`, this works in the children of multiprocessing too.
    """
    _hooks.append(hook)


def _other_threads() -> list[threading.Thread]:
    threads = set(threading.enumerate()) - {threading.current_thread()}
    return [thread for thread in threads if thread.is_alive() and not thread.daemon]


def _run_hooks() -> None:
    # A child of multiprocessing gets here before it has joined its threads.
    if threading.current_thread() is threading.main_thread() and _other_threads():
        threading.Thread(target=_run_hooks).start()
        return
    for thread in _other_threads():
        thread.join()
    for hook in reversed(_hooks):
        hook()


def _register(_: object = None) -> None:
    util.Finalize(None, _run_hooks, exitpriority=-100)


_register()
os.register_at_fork(after_in_child=_register)
util.register_after_fork(_register, _register)  # multiprocessing drops inherited finalizers


_ForkHook = Callable[[Any], None]
_watched: weakref.WeakValueDictionary[tuple[int, _ForkHook], Any] = weakref.WeakValueDictionary()


def renew_after_fork(instance: object, hook: _ForkHook = methodcaller("_after_fork")) -> None:
    """Calls `hook(instance)` in every forked child, for as long as `instance` lives."""
    _watched[id(instance), hook] = instance


def _renew_all() -> None:
    """Runs every hook, the oldest first, even if some raise. Python then prints their errors."""
    with contextlib.ExitStack() as hooks:
        for (_, hook), instance in reversed(list(_watched.items())):
            hooks.callback(hook, instance)


os.register_at_fork(after_in_child=_renew_all)

"""Runs last things when a process ends normally, once its threads and children have ended.

Unlike `atexit`, this works in the children of multiprocessing too.
"""

import os
import threading
from collections.abc import Callable
from multiprocessing import util

_hooks: list[Callable[[], None]] = []


def at_exit(hook: Callable[[], None]) -> None:
    """The last to be given runs first. Forked children run it too."""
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

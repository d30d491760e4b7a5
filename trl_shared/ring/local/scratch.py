"""Rings in a `scratch_dir`, which scripts treat as they do `LazyMemmapStorage`'s.

That storage makes its files at the first write, so scripts often let a temporary folder end before
then. A ring that nobody else has yet can simply be made again.
"""

import os
import warnings
import weakref

from trl_shared.ring.local.mapping import MappedRing
from trl_shared.shm.folder import is_held
from trl_shared.shm.segment import all_segments

_made_here: weakref.WeakSet[MappedRing] = weakref.WeakSet()


def adopt(ring: MappedRing) -> None:
    """For a ring that has just been made in a `scratch_dir`."""
    ring.is_scratch = True
    _made_here.add(ring)
    ours = {other.segment.path for other in _made_here}
    for path in all_segments(folder := ring.segment.path.parent):
        try:
            is_others = path not in ours and is_held(path)
        except OSError:  # it has just ended
            continue
        if is_others:
            return warnings.warn(
                f"another process has a buffer in the scratch_dir {str(folder)!r}, and this one "
                "shares no rows with it; to open one buffer from both, pass path= in its place",
                stacklevel=2,
            )


def _before_fork() -> None:
    for ring in list(_made_here):
        ring.restore_folder()


os.register_at_fork(before=_before_fork, after_in_child=_made_here.clear)

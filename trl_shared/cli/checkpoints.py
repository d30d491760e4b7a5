"""`trl-shared save` and `load`."""

import contextlib
from collections.abc import Iterator
from functools import partial

from tqdm import tqdm

from trl_shared.checkpoint.access import dump, extras_of
from trl_shared.checkpoint.checkpoint import Progress
from trl_shared.cli import inspection
from trl_shared.replay.load import load_with
from trl_shared.ring.local.ring import LocalRing
from trl_shared.rows.rows import Rows
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.segment import Segment


def save(target: str, path: str) -> None:
    ring = LocalRing(Segment(inspection.find(target)), readonly=True)
    with _bar("Saving") as progress:
        dump(Rows(ring), path, partial(extras_of, ring), Deadline(None), progress)
    print(f"Saved {target!r} to {path!r}")


def load(path: str, target: str, max_size: int | None) -> None:
    options = {"name": None, "path": target} if "/" in target else {"name": target, "path": None}
    sized = {} if max_size is None else {"max_size": max_size}
    with _bar("Loading") as progress:
        buffer = load_with(progress, path, Deadline(None), options | sized)
    print(f"Loaded {len(buffer):,} rows as {target!r}")


@contextlib.contextmanager
def _bar(job: str) -> Iterator[Progress]:
    with tqdm(desc=job, unit=" rows", unit_scale=True, delay=0.5) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show

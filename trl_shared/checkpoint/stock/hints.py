"""What the buffer that is loading knows, and a stock checkpoint does not say."""

from collections.abc import Collection
from typing import NamedTuple

from trl_shared.checkpoint.stock_marks import DEFAULT_H5
from trl_shared.layout.keys import Key


class Hints(NamedTuple):
    ndim: int | None = None
    keys: Collection[Key] = ()  # of its columns, if it has been written to
    # The rest are the settings of its checkpointer.
    done_keys: Collection[Key] | None = None
    reward_keys: Collection[Key] | None = None
    h5_file: str = DEFAULT_H5


NO_HINTS = Hints()

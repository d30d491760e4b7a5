"""What the buffer that is loading knows, and a stock checkpoint does not say."""

from collections.abc import Collection
from typing import NamedTuple

from trl_shared.checkpoint.stock_marks import DEFAULT_H5
from trl_shared.layout.keys import Key
from trl_shared.ring.schema import Settings


class Hints(NamedTuple):
    ndim: int | None = None
    keys: Collection[Key] = ()  # of its columns, if it has been written to
    settings: Settings = Settings(1)  # for the keys that it stores as ragged
    # The rest are the settings of its checkpointer.
    done_keys: Collection[Key] | None = None
    reward_keys: Collection[Key] | None = None
    h5_file: str = DEFAULT_H5


NO_HINTS = Hints()

"""`Parameters`: the weights that a learner publishes, as arrays."""

from functools import partial
from typing import Any

import numpy as np

from trl_shared.numpy.backend import NUMPY
from trl_shared.ring import versions
from trl_shared.ring.interface import PARAMETERS, Ring
from trl_shared.ring.local.ring import LocalRing
from trl_shared.runtime.deadline import Deadline
from trl_shared.shm.segment import Segment


class Parameters:
    """Reads the `SharedParameters` of that name. Passing it to another process shares it.

    Args:
        timeout: seconds to wait for the name to appear.

    Example:
        >>> import torch
        >>> import trl_shared
        >>> _ = trl_shared.hogwild.SharedParameters(torch.nn.Linear(3, 2), name="policy")
        >>> version, weights = trl_shared.numpy.Parameters("policy").pull()
        >>> version, weights["weight"].shape
        (0, (2, 3))
        >>> trl_shared.unlink("policy")
    """

    _pulled: tuple[int, dict[str, Any]] | None = None

    def __init__(self, name: str, *, timeout: float | None = None) -> None:
        deadline = Deadline(0 if timeout is None else timeout)
        segment = deadline.retry(partial(Segment.find, name), FileNotFoundError)
        self._ring: Ring = LocalRing(segment, True, PARAMETERS)

    @classmethod
    def _on(cls, ring: Ring) -> "Parameters":
        parameters = cls.__new__(cls)
        parameters._ring = ring
        return parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return self._on, (self._ring,)

    @property
    def version(self) -> int:
        """The latest."""
        return versions.latest(self._ring)

    def pull(self, *, timeout: float | None = None) -> tuple[int, dict[str, Any]]:
        """The latest version, and its arrays by the names of the module's parameters and buffers.

        While the version stays the same, so do the arrays, and so they are read-only. Those of
        bfloat16 come as float32.

        Args:
            timeout: seconds to wait for a server's answers.
        """
        version, arrays = self._pulled = Deadline(timeout).run(self._latest)
        return version, dict(arrays)

    def _latest(self) -> tuple[int, dict[str, Any]]:
        version, pulled = self.version, self._pulled
        if pulled and pulled[0] == version:
            return pulled
        schema = self._ring.require_schema()
        arrays = [np.empty(column.shape, _dtype(column.dtype)) for column in schema.columns]
        version = versions.read(self._ring, version, list(map(NUMPY.address, arrays)))
        found = {}
        for name, column, array in zip(schema.structure, schema.columns, arrays, strict=True):
            if column.dtype == "bfloat16":  # the upper half of a float32
                wide = array.astype(np.uint32)
                array = np.left_shift(wide, np.uint32(16), out=wide).view(np.float32)
            array.flags.writeable = False
            found[name] = array
        return version, found

    def close(self) -> None:
        """Detaches this handle. Other processes go on."""
        self._ring.close()

    def __enter__(self) -> "Parameters":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self._ring.name!r})"


def _dtype(name: str) -> Any:
    if (dtype := np.uint16 if name == "bfloat16" else NUMPY.dtype_named(name)) is None:
        raise TypeError(f"NumPy has no {name}; publish these weights in another dtype")
    return dtype

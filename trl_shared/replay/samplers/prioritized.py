"""Sampling in proportion to priorities that every process shares."""

from typing import Any

import torch
from torch import Tensor
from torchrl.data.replay_buffers import PrioritizedSampler

from trl_shared.layout.layout import WEIGHT
from trl_shared.layout.priorities import REDUCTIONS
from trl_shared.replay.samplers.base import IndexedSampler, Sample, as_sample
from trl_shared.ring.errors import NoRows, no_rows_to_sample
from trl_shared.ring.sampler_index import MAX_ALPHA, SamplerParams
from trl_shared.ring.schema import MAX_PRIORITY
from trl_shared.rows import priority_updates
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.rows.usual_draws import try_draw_by_priority
from trl_shared.runtime.arguments import real_number
from trl_shared.tensors.torch_private import CPU


class SharedPrioritizedSampler(IndexedSampler, PrioritizedSampler):
    """TorchRL's `PrioritizedSampler`, with one set of priorities for all processes.

    A row is drawn in proportion to `(priority + eps) ** alpha`. Its "priority_weight" is the
    least chance of any row, divided by its own, to the power `beta`. A new row gets the
    "td_error" that it was written with, or else the largest priority so far.

    Args:
        alpha, beta: may be changed at any time, as TorchRL's schedulers do. Each process has
            its own.
        dtype: of the weights. Priorities are stored as float32.
        reduction: how several errors in one row become its priority: "max", "min", "mean",
            "median" or "sum".
        max_priority_within_buffer: new rows get the largest priority in the buffer, as of this
            sampler's last draw or update, rather than the largest ever.
        max_capacity, device: accepted as TorchRL's keywords, and have no effect.

    **Priorities:**

    - The largest so far is at least 1, and `empty()` resets it. An edit keeps a row's priority.
      With `ndim` above 1, each environment's step has its own.
    - NaN, infinity and negative values raise `ValueError`, and change nothing. With `eps=0`, a row
      of priority 0 is never drawn, and plays no part in the weights.
    - `alpha` is at most 7, which keeps every sum finite. After it changes, the next draw weighs
      every row anew.
    - Once any process has this sampler, a batch may lack "td_error". It is a column only if the
      first write had it, and a batch without it then stores the largest so far. Until then it is
      ordinary data, and a row whose value is no valid priority gets the largest so far.
    - A learner that is killed during an update leaves each row its old or its new priority. Running
      samplers may need `len(rb) / 256` batches to notice that update.

    Example:
        >>> import torch
        >>> from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer
        >>> rb = SharedReplayBuffer(1000, sampler=SharedPrioritizedSampler(), batch_size=4)
        >>> _ = rb.extend({"observation": torch.randn(10, 3)})
        >>> batch = rb.sample()
        >>> batch["priority_weight"]
        tensor([1., 1., 1., 1.])
        >>> rb.update_tensordict_priority(batch.set("td_error", torch.rand(4)))
    """

    device = CPU
    _is_prioritized = True

    def __init__(
        self,
        alpha: float = 0.7,
        beta: float = 0.5,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        *,
        max_capacity: int | None = None,
        device: Any = None,
    ) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be one of {list(REDUCTIONS)}, not {reduction!r}")
        if isinstance(alpha, int) and alpha > MAX_ALPHA:
            raise ValueError(f"alpha is {alpha}; unlike TorchRL's, this sampler takes no capacity")
        self.alpha, self.beta = alpha, beta
        self._eps = real_number("eps", eps, 0, MAX_PRIORITY)
        self.dtype = dtype
        self.reduction = reduction
        self._max_priority_within_buffer = bool(max_priority_within_buffer)

    @property
    def alpha(self) -> float:
        """After a change, the next draw weighs every row anew."""
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._alpha = real_number("alpha", value, 0, MAX_ALPHA)

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = real_number("beta", value, 0, MAX_PRIORITY)

    @property
    def max_size(self) -> int:
        return self._rows_of(None).store.settings.max_size

    @property
    def default_priority(self) -> float:
        """What a new row gets if it brings none."""
        return 1.0 if self._rows is None else self._rows.store.running_maximum()

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Sets priorities for every process."""
        self._update(self._rows_of(storage), index, priority, None)

    def _update(self, rows: Rows, index: Any, priority: Any, generations: Tensor | None) -> None:
        priority_updates.update(rows, index, priority, generations)
        if self._max_priority_within_buffer and rows.known_layout:
            rows.retry_if_outgrown(lambda: self._catch_up(rows))

    def _catch_up(self, rows: Rows) -> None:
        index = self._index_of(rows)
        index.can_draw(index.last_params or self._params(rows, 0))

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Gives these rows the priority of a new one."""
        maximum = self._rows_of(storage).store.running_maximum()
        self.update_priority(index, maximum, storage=storage)

    def _params(self, rows: Rows, batch_size: int) -> SamplerParams:
        lowers = self._max_priority_within_buffer and not rows.store.readonly
        return SamplerParams(1, 0, 0, True, self._alpha, self._beta, self._eps, lowers)

    def _try_read(self, rows: Rows, batch_size: int, generator: torch.Generator | None) -> Any:
        """The fast path of `_read`, which gives a labelled batch or None."""
        if self._index is None:
            return None
        index, params = self._index_of(rows), self._params(rows, batch_size)
        return try_draw_by_priority(rows, batch_size, generator, index, params, self.dtype)

    def _read(self, rows: Rows, batch_size: int, context: DrawContext) -> Sample:
        index, params = self._index_of(rows), self._params(rows, batch_size)
        drawn = rows.draw_from(index, params, (batch_size,), self.dtype, context)
        if not drawn:
            raise NoRows(_ALL_ZERO) if rows.store.size() else no_rows_to_sample()
        return as_sample(rows, drawn, {WEIGHT: drawn.weights})


_ALL_ZERO = "Cannot sample, as every priority is 0; give the sampler an eps above 0."

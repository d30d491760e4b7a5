"""Sampling consecutive steps of one episode, however writers interleave."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import PrioritizedSliceSampler, SliceSampler

from trl_shared.replay.layout import Layout
from trl_shared.replay.rows import Drawn, NoRows, Rows, no_rows_to_sample, spread
from trl_shared.replay.samplers.indexed import IndexedSampler, Sample
from trl_shared.replay.samplers.marks import find_marks
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.threads import on_one_thread
from trl_shared.replay.values import as_bits, as_key
from trl_shared.ring.index import Marks, Rule
from trl_shared.ring.schema import MAX_SIZE, whole_number


class SharedSliceSampler(IndexedSampler, SliceSampler):
    """TorchRL's `SliceSampler`, with its keywords, layouts and markers, for any number of writers.

    A slice is consecutive steps of one episode of one writer. An episode is drawn uniformly from
    those that are long enough, then a place in it.

    Episodes are told apart by trajectory id, if the rows have one, and end at a done flag. With
    flags alone, a flat batch counts as consecutive steps; write many environments as
    `[envs, time]` to a storage with `ndim=2`.

    `cache_values`, `compile` and `use_gpu` have no effect. `ends` and `trajectories` are refused.

    Example:
        >>> from trl_shared import SharedReplayBuffer, SharedSliceSampler
        >>> rb = SharedReplayBuffer(1000, sampler=SharedSliceSampler(slice_len=3), batch_size=6)
        >>> for step in range(3):  # one step of two environments at a time
        ...     _ = rb.extend({"episode": [0, 1], "step": [step, step]})
        >>> rb.sample()["step"]
        tensor([0, 1, 2, 0, 1, 2])
    """

    def __init__(
        self, slice_len: int | None = None, num_slices: int | None = None, **options: Any
    ) -> None:
        options.update(compile=False, use_gpu=False)
        SliceSampler.__init__(self, slice_len=slice_len, num_slices=num_slices, **options)
        self._check_slice_settings()

    def _check_slice_settings(self) -> None:
        if "static-stop-and-length" in self._cache:
            raise ValueError(
                "ends= and trajectories= describe slots, which other processes overwrite; store "
                "them in the rows, and pass end_key or traj_key"
            )
        for name in ("slice_len", "num_slices"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, 1, MAX_SIZE))

    def _marks(self, rows: Rows) -> Marks:
        return find_marks(rows.layout, self)

    def _shape(self, batch_size: int) -> tuple[int, int]:
        length, count = self._adjusted_batch_size(batch_size * (self._batch_size_multiplier or 1))
        return count, length

    def _rule(self, rows: Rows, batch_size: int) -> Rule:
        length = self._shape(batch_size)[1] or self.slice_len or 1
        left, right = (
            length - 1 if side is True else whole_number("span", int(side), 0, length - 1)
            for side in self.span
        )
        rule = super()._rule(rows, batch_size)
        return rule._replace(length=length, left=left, right=right, strict=self.strict_length)

    def _read(self, rows: Rows, batch_size: int) -> Sample:
        rule, shape = self._rule(rows, batch_size), self._shape(batch_size)
        if rows.known_layout is None:
            raise no_rows_to_sample()
        if not (drawn := rows.draw_from(self._index_of(rows), rule, shape, self._rng)):
            raise NoRows(
                f"Did not find a single trajectory with sufficient length ({rule.length} steps). "
                "To wait for one, use sample(wait=True)."
            )
        sample = on_one_thread(lambda: self._laid_out(rows, drawn))
        self._warn_if_short_batch(sample.info["index"], drawn.cells.numel())
        return sample

    def _laid_out(self, rows: Rows, drawn: Drawn) -> Sample:
        steps, last = np.arange(drawn.cells.shape[1]), drawn.lengths[:, None] - 1
        real = steps <= last
        is_flat = self.output_layout == "flat"
        kept = torch.from_numpy(real) if is_flat and not (self.pad_output or real.all()) else None

        def lay_out(values: Any) -> Tensor:
            tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
            if kept is not None:
                return as_bits(tensor)[kept].view(tensor.dtype)
            return tensor.flatten(0, 1) if is_flat else tensor

        tensors, index = list(map(lay_out, drawn.tensors)), rows.coordinates(lay_out(drawn.cells))
        starts, ends = lay_out(real & (steps == 0)), lay_out(steps == last)
        info: dict[Any, Any] = self._markers(rows.layout, tensors, starts, ends)
        if self.pad_output or (not is_flat and (not self.strict_length or any(self.span))):
            info["collector", "mask"] = lay_out(real)
        if self._is_prioritized:
            weights = drawn.weights_as(self.dtype)[:, None].expand(real.shape)
            info["priority_weight"] = lay_out(weights.contiguous())
        info.update(index=index, index_generation=lay_out(drawn.generations))
        return Sample(rows.build(tensors, index[0], by_lane=True), info, lay_out(steps >= last))

    def _markers(
        self, layout: Layout, tensors: list[Tensor], starts: Tensor, ends: Tensor
    ) -> dict[Any, Tensor]:
        """What lets a batch be split into its slices, even where two of one episode meet."""

        def stored(key: Any) -> Tensor | None:
            column = layout.column_of(key)
            return None if column is None else tensors[column]

        def raised(flags: Tensor, where: Tensor) -> Tensor:
            return flags.masked_fill(spread(where, flags.shape), True)

        markers = {}
        if self.output_layout == "batch_time":
            markers[self.slice_end_key] = ends[..., None]
        elif self.truncated_key is not None:
            *parent, _ = as_key(self.truncated_key) or (self.truncated_key,)
            done, terminated = ((*parent, name) if parent else name for name in _FLAGS)
            markers[self.truncated_key] = truncated = ends[:, None]
            flags = stored(done)
            markers[done] = truncated.clone() if flags is None else raised(flags, ends)
            flags = stored(terminated)
            markers[terminated] = torch.zeros_like(truncated) if flags is None else flags
        if (flags := stored(self.init_key)) is not None:
            markers[self.init_key] = raised(flags, starts)
        return markers


_FLAGS = "done", "terminated"


class SharedPrioritizedSliceSampler(
    SharedSliceSampler, SharedPrioritizedSampler, PrioritizedSliceSampler
):
    """Slices as `SharedSliceSampler` gives them, drawn by the priority of their first step.

    It takes the keywords of that class and of `SharedPrioritizedSampler`. Every step of a slice
    has the slice's "priority_weight". As in TorchRL, `span` acts on the right only.

    Example:
        >>> from trl_shared import SharedPrioritizedSliceSampler, SharedReplayBuffer
        >>> sampler = SharedPrioritizedSliceSampler(slice_len=2, eps=0)
        >>> rb = SharedReplayBuffer(1000, sampler=sampler, batch_size=4)
        >>> _ = rb.extend({"episode": [7, 7, 7], "step": [0, 1, 2], "td_error": [0.0, 1.0, 0.0]})
        >>> rb.sample()["step"]
        tensor([1, 2, 1, 2])
    """

    def __init__(
        self,
        alpha: float = 0.7,
        beta: float = 0.5,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        *,
        max_priority_within_buffer: bool = False,
        max_capacity: int | None = None,
        **options: Any,
    ) -> None:
        SharedSliceSampler.__init__(self, **options)
        settings = alpha, beta, eps, dtype, reduction, max_priority_within_buffer
        SharedPrioritizedSampler.__init__(self, *settings)

    __repr__ = PrioritizedSliceSampler.__repr__

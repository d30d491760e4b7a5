"""Sampling consecutive steps of one episode, however writers interleave."""

from typing import Any

import torch
from torchrl.data.replay_buffers import PrioritizedSliceSampler, SliceSampler

from trl_shared.layout.layout import WEIGHT
from trl_shared.replay.samplers.base import IndexedSampler, Sample
from trl_shared.replay.samplers.episode_keys import find_episode_columns
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.samplers.slice_flags import Edges, markers
from trl_shared.replay.samplers.split_check import SplitCheck
from trl_shared.ring.errors import NoRows
from trl_shared.ring.sampler_index import EpisodeColumns, SamplerParams
from trl_shared.ring.schema import MAX_SIZE
from trl_shared.rows.backend import as_bits
from trl_shared.rows.layout import TensorLayout
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import DrawContext, Rows
from trl_shared.runtime.arguments import whole_number
from trl_shared.tensors.allocators import Shape
from trl_shared.tensors.threads import on_one_thread


class SharedSliceSampler(IndexedSampler, SliceSampler):
    """TorchRL's `SliceSampler`, with its keywords, layouts and markers, for any number of writers.

    A slice is consecutive steps of one episode of one writer, which is one thread using one
    handle. An episode is drawn uniformly from those that are long enough, then a place in it.

    Episodes are told apart by trajectory id, if the rows have one, and end at a done flag. With
    flags alone, a flat batch counts as consecutive steps; write many environments as
    `[envs, time]` to a storage with `ndim=2`. With `cross_resets=True`, slices go by `traj_key`
    alone, across done flags and "is_init", but still never join two writers or environments.

    Unlike in TorchRL:

    - Ids and done flags both count, whichever key you pass. A stock `SliceSampler` warns once if a
      flag splits the rows of one id. They cannot be keys of `dedup` or `compress`, and there are at
      most 8 `end_keys`.
    - With `span=i`, a slice keeps at least `slice_len - i` steps, at either end.
    - `("collector", "mask")` is there whenever the settings allow padding.
    - `fragmented=True` also splits an episode where `step_key` does not go up by one, so write
      steps in order.
    - `cache_values`, `compile` and `use_gpu` have no effect. `ends`, `trajectories` and
      `replacement=False` are refused.

    Example:
        >>> from trl_shared import SharedReplayBuffer, SharedSliceSampler
        >>> rb = SharedReplayBuffer(1000, sampler=SharedSliceSampler(slice_len=3), batch_size=6)
        >>> for step in range(3):  # one step of two environments at a time
        ...     _ = rb.extend({"episode": [0, 1], "step": [step, step]})
        >>> rb.sample()["step"]
        tensor([0, 1, 2, 0, 1, 2])
    """

    cross_resets = False
    _split_check: SplitCheck | None = None  # for one that was TorchRL's

    def __init__(
        self,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: Any = None,
        end_key: Any = None,
        strict_length: bool = True,
        *,
        cross_resets: bool = False,
        **options: Any,
    ) -> None:
        options.update(traj_key=traj_key, end_key=end_key, strict_length=strict_length)
        options.update(compile=False, use_gpu=False)
        # Its constructor checks them, but refuses `fragmented` in a subclass.
        self.__dict__.update(
            vars(SliceSampler(slice_len=slice_len, num_slices=num_slices, **options))
        )
        self.cross_resets = bool(cross_resets)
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("traj_key", "end_key", "end_keys", "step_key", "fragmented", "cross_resets"):
            self._index = None  # which was made by the old ones
        super().__setattr__(name, value)

    def _episode_columns(self, layout: TensorLayout) -> EpisodeColumns:
        return find_episode_columns(layout, self)

    def _params(self, rows: Rows, batch_size: int) -> SamplerParams:
        if self._split_check and rows.known_layout:
            self._split_check.run(rows, self)
        size = batch_size * (self._batch_size_multiplier or 1)
        length = self._adjusted_batch_size(size)[0] or 1
        if self.strict_length and (layout := rows.known_layout) and length > layout.schema.capacity:
            raise RuntimeError(
                f"no trajectory can have sufficient length ({length} steps), as the buffer holds "
                f"{layout.schema.capacity:,} per environment; use shorter slices or a larger buffer"
            )
        left, right = self.span
        if left or right:
            left, right = _overhang(left, length), _overhang(right, length)
        return SamplerParams(
            length, left, right, self.strict_length, *super()._params(rows, batch_size)[4:]
        )

    def _read(self, rows: Rows, batch_size: int, context: DrawContext) -> Sample:
        params = self._params(rows, batch_size)
        size = batch_size * (self._batch_size_multiplier or 1)
        shape = (size,) if self.output_layout == "flat" else (size // params.length, params.length)
        if not (drawn := self._draw(rows, params, shape, context)):
            raise NoRows(
                f"Did not find a single trajectory with sufficient length ({params.length} steps). "
                "To wait for one, use sample(wait=True)."
            )
        sample = on_one_thread(lambda: self._laid_out(rows, drawn, params.length))
        self._warn_if_short_batch(sample[1]["index"], size)
        return sample

    def _draw(
        self, rows: Rows, params: SamplerParams, shape: Shape, context: DrawContext
    ) -> Drawn | None:
        dtype = self.dtype if self._is_prioritized else None
        layout = rows.layout  # first, as a later one may have flags that the index does not follow
        index, is_padded = self._index_of(rows), self.pad_output or len(shape) > 1
        drawn: Drawn | None = rows.draw_from(
            index, params, shape, dtype, context, is_padded, layout
        )
        return drawn

    def _laid_out(self, rows: Rows, drawn: Drawn, length: int) -> Sample:
        tensors, cells, generations, weights, lengths = drawn
        edges = Edges.of(cells.shape, length, lengths)
        is_padded = self.pad_output or self.output_layout != "flat"
        if lengths is not None and not is_padded and not (real := edges.real).all():
            tensors = [as_bits(tensor)[real].view(tensor.dtype) for tensor in tensors]
            cells, generations, edges = cells[real], generations[real], edges.only(real)
            weights = None if weights is None else weights[real]

        info = markers(self, rows.layout_of(tensors), tensors, edges)
        if lengths is not None and is_padded:
            info["collector", "mask"] = edges.real
        if weights is not None:
            info[WEIGHT] = weights
        index = info["index"] = rows.coordinates(cells)
        info["index_generation"] = generations
        return rows.build(tensors, index[0], by_lane=True), info, edges.breaks


def _overhang(span: bool | int, length: int) -> int:
    return length - 1 if span is True else whole_number("span", span or 0, 0, length - 1)


class SharedPrioritizedSliceSampler(
    SharedSliceSampler, SharedPrioritizedSampler, PrioritizedSliceSampler
):
    """Slices as `SharedSliceSampler` gives them, drawn by the priority of their first step.

    It takes the keywords of that class and of `SharedPrioritizedSampler`. Every step of a slice
    has the slice's "priority_weight". As in TorchRL, `span` acts on the right only.

    An update from a flat batch sets each step's priority. One from a `[slices, time]` batch sets
    each first step's to the `reduction` of its slice's errors. Padding is left out.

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
        device: Any = None,
        **options: Any,
    ) -> None:
        SharedSliceSampler.__init__(self, **options)
        settings = alpha, beta, eps, dtype, reduction, max_priority_within_buffer
        SharedPrioritizedSampler.__init__(self, *settings)

    __repr__ = PrioritizedSliceSampler.__repr__

"""Turns TorchRL's samplers that keep an index into their shared versions."""

from typing import Any

from torchrl.data.replay_buffers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    PromptGroupSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StalenessAwareSampler,
    StreamingSliceSampler,
)

from trl_shared.replay.samplers.episode_slices import (
    SharedSliceSamplerWithoutReplacement,
    SharedStreamingSliceSampler,
)
from trl_shared.replay.samplers.groups import SharedPromptGroupSampler
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.samplers.slices import SharedPrioritizedSliceSampler, SharedSliceSampler
from trl_shared.replay.samplers.split_check import SplitCheck
from trl_shared.replay.samplers.staleness import SharedStalenessAwareSampler

SHARED: dict[type, Any] = {
    PrioritizedSampler: SharedPrioritizedSampler,
    SliceSampler: SharedSliceSampler,
    PrioritizedSliceSampler: SharedPrioritizedSliceSampler,
    SliceSamplerWithoutReplacement: SharedSliceSamplerWithoutReplacement,
    StreamingSliceSampler: SharedStreamingSliceSampler,
    PromptGroupSampler: SharedPromptGroupSampler,
    StalenessAwareSampler: SharedStalenessAwareSampler,
}
# Its trees, its index and its compiled method.
_PRIVATE_STATE = "_sum_tree", "_min_tree", "_max_priority", "_fragmented_index", "_get_index"


def make_shared(sampler: Any) -> None:
    """In place, so that a scheduler or a user who holds the sampler still steers it."""
    if (cls := SHARED.get(type(sampler))) is None:
        return
    shared = cls.__new__(cls)
    vars(shared).update((k, v) for k, v in vars(sampler).items() if k not in _PRIVATE_STATE)
    if isinstance(shared, SharedSliceSampler):
        shared._check_slice_settings()
        shared._split_check = SplitCheck() if sampler._fetch_traj else None
    if isinstance(shared, SharedPrioritizedSampler):
        settings = sampler.alpha, sampler.beta, sampler._eps, sampler.dtype, sampler.reduction
        SharedPrioritizedSampler.__init__(shared, *settings, sampler._max_priority_within_buffer)
    sampler.__class__, sampler.__dict__ = cls, vars(shared)

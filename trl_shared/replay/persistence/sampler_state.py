"""A sampler's class and settings as plain values, from which `load` builds it again (G9)."""

import warnings
from inspect import signature
from typing import Any

from torchrl.data import (
    PromptGroupSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    StreamingSliceSampler,
)
from torchrl.data.replay_buffers import StalenessAwareSampler

from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.samplers.slices import SharedPrioritizedSliceSampler, SharedSliceSampler
from trl_shared.replay.samplers.stock import SHARED

# Subclasses come before their bases.
_CLASSES: dict[str, Any] = {
    "prioritized slices": SharedPrioritizedSliceSampler,
    "slices without replacement": SliceSamplerWithoutReplacement,
    "streaming slices": StreamingSliceSampler,
    "slices": SharedSliceSampler,
    "prioritized": SharedPrioritizedSampler,
    "groups": PromptGroupSampler,
    "staleness": StalenessAwareSampler,
    "without replacement": SamplerWithoutReplacement,
    "uniform": RandomSampler,
}
_SLICE_KEYWORDS = (
    *("slice_len", "num_slices", "traj_key", "end_keys", "step_key", "fragmented"),
    *("truncated_key", "init_key", "slice_end_key", "time_dim_name"),
    *("strict_length", "pad_output", "output_layout", "cross_resets"),
)
_GROUP_KEYWORDS = "num_groups", "samples_per_group", "group_key", "strategy", "reward_key"


def describe_sampler(sampler: Any) -> dict[str, Any]:
    kind = next((kind for kind, cls in _CLASSES.items() if isinstance(sampler, cls)), "uniform")
    keywords: dict[str, Any] = {}
    record = {"kind": kind, "keywords": keywords}
    if type(sampler) not in (cls := _CLASSES[kind], SHARED.get(cls)):
        record["subclass"] = type(sampler).__name__
    if isinstance(sampler, SharedPrioritizedSampler):
        keywords.update(alpha=sampler.alpha, beta=sampler.beta, eps=sampler._eps)
        keywords.update(dtype=sampler.dtype, reduction=sampler.reduction)
        keywords["max_priority_within_buffer"] = sampler._max_priority_within_buffer
    if isinstance(sampler, SharedSliceSampler):
        keywords.update((name, getattr(sampler, name)) for name in _SLICE_KEYWORDS)
        keywords["end_key"] = None if sampler.end_keys else sampler.end_key
        keywords["span"] = tuple(side is True or int(side) for side in sampler.span)
        record["prefers_ids"] = sampler._fetch_traj
    if isinstance(sampler, SamplerWithoutReplacement):
        keywords.update(drop_last=bool(sampler.drop_last), shuffle=bool(sampler.shuffle))
    if isinstance(sampler, PromptGroupSampler):
        keywords.update((name, getattr(sampler, name)) for name in _GROUP_KEYWORDS)
    if isinstance(sampler, StalenessAwareSampler):
        keywords.update(max_staleness=int(sampler.max_staleness), version_key=sampler._version_key)
        if sampler._weight_fn is not StalenessAwareSampler()._weight_fn:
            record["subclass"] = "staleness_weight_fn of its own"
    if cls in SHARED:  # TorchRL's own class, which takes fewer
        taken = signature(cls.__init__).parameters
        record["keywords"] = {k: v for k, v in keywords.items() if k in taken}
    return record


def build_sampler(state: dict[str, Any]) -> Any:
    """From a checkpoint's handle state."""
    record = state.get("sampler_settings") or _infer(state)
    cls = _CLASSES.get(record["kind"], RandomSampler)
    if name := record.get("subclass"):
        warnings.warn(
            f"this checkpoint was saved with a {name}, which load() cannot build from it, so the "
            f"buffer has a {cls.__name__}; pass sampler=",
            stacklevel=2,
        )
    sampler = cls(**record["keywords"])
    if "prefers_ids" in record:
        sampler._fetch_traj = record["prefers_ids"]
    return sampler


def _infer(state: dict[str, Any]) -> dict[str, Any]:
    """TorchRL's checkpoints, and those of release 0.1, hold only the sampler's state."""
    if exponents := state.get("exponents"):
        keywords = dict(zip(("alpha", "beta", "eps"), exponents, strict=True))
        return {"kind": "prioritized", "keywords": keywords}
    name = state.get("sampler", ["RandomSampler"])[0]
    if name == SamplerWithoutReplacement.__name__:
        return {"kind": "without replacement", "keywords": {}}
    return {"kind": "uniform", "keywords": {}, "subclass": name != "RandomSampler" and name}

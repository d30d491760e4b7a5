"""Which stock parts are right on a shared storage. The others are refused, with an alternative.

docs/torchrl.md gives the same decisions as a table.
"""

from typing import Any, NoReturn

from torchrl.data.replay_buffers import (
    ConsumingSampler,
    HERReplayBuffer,
    ImmutableDatasetWriter,
    PrioritizedSampler,
    PromptGroupSampler,
    RandomSampler,
    RoundRobinWriter,
    Sampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    StalenessAwareSampler,
    StreamingSliceSampler,
    TensorDictRoundRobinWriter,
    Transition,
)

_UNIFORM = "use RandomSampler, the default, or a LazyMemmapStorage in one process"
_SLICES = "use SharedSliceSampler"

_NOT_YET = {
    SliceSamplerWithoutReplacement: f"it would mix the episodes of different writers; {_SLICES}",
    StreamingSliceSampler: f"it would miss the writes of other processes; {_SLICES}",
}
# The exact classes become their shared versions, but a subclass counts on their private state.
_DERIVE_FROM = {
    SliceSampler: "SharedSliceSampler or SharedPrioritizedSliceSampler",
    PrioritizedSampler: "SharedPrioritizedSampler",
}
_NEVER = {
    HERReplayBuffer: "it would take goals from other writers' episodes; relabel each episode in "
    "its actor, and write it to a TensorDictReplayBuffer",
    StalenessAwareSampler: "a row can be overwritten between its choice and the read; use "
    "RandomSampler, and weight or mask the batch by the version that it holds",
    ConsumingSampler: "other processes would not see which rows it has used up; use "
    "consume_after_n_samples=1 when you make the buffer",
    PromptGroupSampler: "a group can be overwritten between its choice and the read; store each "
    "group as one row, and use RandomSampler",
}
# A sampler hears of a write only in the process that made it.
_WRITE_HOOKS = ("add", "extend", "mark_update")


def unsupported(what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported on a SharedStorage yet: {advice}")


def refuse_checkpoints(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "the cursor and the priorities are in the storage's checkpoint; use the buffer's method"
    )


def refuse_trajectories(what: str) -> NoReturn:
    raise unsupported(what, f"it would mix the episodes of different writers; {_SLICES}")


def check_class(part: object) -> None:
    """For a buffer or a sampler."""
    name = type(part).__name__
    for cls, advice in _NOT_YET.items():
        if isinstance(part, cls):
            raise unsupported(name, advice)
    for cls, advice in _NEVER.items():
        if isinstance(part, cls):
            raise TypeError(f"{name} cannot be right on a SharedStorage: {advice}")


def check_sampler(sampler: Any) -> None:
    check_class(sampler)
    ours = next((cls for cls in type(sampler).__mro__ if _is_ours(cls)), Sampler)
    for cls, advice in _DERIVE_FROM.items():
        if isinstance(sampler, cls) and ours is Sampler:
            raise TypeError(
                f"{type(sampler).__name__} would keep its state in one process; use {advice} as "
                "its base class"
            )
    for hook in _WRITE_HOOKS:
        if getattr(type(sampler), hook) is not getattr(ours, hook):
            raise TypeError(
                f"{type(sampler).__name__} follows writes through {hook}(), so it would miss those "
                f"of other processes; {_UNIFORM}"
            )


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("trl_shared.")


def check_queue_sampler(sampler: Any) -> None:
    if type(sampler) is not RandomSampler:
        raise ValueError(
            f"this buffer is a queue, whose rows come out in order, so a {type(sampler).__name__} "
            "has nothing to choose; leave sampler= out"
        )


def check_sample_unit(unit: object) -> None:
    if unit is not None and type(unit) is not Transition:
        refuse_trajectories(f"sample_unit={type(unit).__name__}")


def is_round_robin(writer: object) -> bool:
    """Subclasses may place rows otherwise, so only the exact classes count."""
    return type(writer) in (RoundRobinWriter, TensorDictRoundRobinWriter)


def check_foreign_writer(writer: object) -> None:
    if type(writer) is not ImmutableDatasetWriter:
        raise TypeError(
            f"{type(writer).__name__} keeps its cursor or ranking in one process, so it would "
            "overwrite other processes' rows; leave writer= out, or use SharedWriter"
        )

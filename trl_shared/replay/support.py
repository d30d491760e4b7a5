"""Which stock parts are right on a shared storage. The others are refused, with an alternative.

docs/torchrl.md gives the same decisions as a table.
"""

from typing import Any, NoReturn

from torchrl.data.replay_buffers import (
    ConsumingSampler,
    HERReplayBuffer,
    ImmutableDatasetWriter,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    PromptGroupSampler,
    RateLimitedReplayBuffer,
    RoundRobinWriter,
    Sampler,
    SliceSampler,
    StalenessAwareSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictRoundRobinWriter,
    Transition,
)

_UNIFORM = "use RandomSampler, the default, or a LazyMemmapStorage in one process"
_LOCAL_PRIORITIES = f"its priorities would stay in one process; {_UNIFORM}"
_WHOLE_EPISODES = (
    "store each episode or window as one row, by extending with a batch of shape [episodes, steps]"
)

_NOT_YET = {
    SliceSampler: f"its slices would mix the episodes of different writers; {_WHOLE_EPISODES}",
    PrioritizedSampler: _LOCAL_PRIORITIES,
    PrioritizedReplayBuffer: _LOCAL_PRIORITIES,
    TensorDictPrioritizedReplayBuffer: _LOCAL_PRIORITIES,
    ConsumingSampler: f"other processes would not see which rows it has used up; {_UNIFORM}",
    RateLimitedReplayBuffer: "it would count only one process's samples; use a ReplayBuffer, and "
    "pace it by rb.stats()",
}
_NEVER = {
    HERReplayBuffer: "it would take goals from other writers' episodes; relabel each episode in "
    "its actor, and write it to a TensorDictReplayBuffer",
    StalenessAwareSampler: "a row can be overwritten between its choice and the read; use "
    "RandomSampler, and weight or mask the batch by the version that it holds",
    PromptGroupSampler: "a group can be overwritten between its choice and the read; store each "
    "group as one row, and use RandomSampler",
}
# A sampler hears of a write only in the process that made it.
_WRITE_HOOKS = ("add", "extend", "mark_update")


def unsupported(what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported on a SharedStorage yet: {advice}")


def refuse_checkpoints(*_: Any, **__: Any) -> NoReturn:
    raise unsupported("a checkpoint", "save a copy of the rows with rb[:].memmap(path)")


def refuse_trajectories(what: str) -> NoReturn:
    raise unsupported(what, f"it would mix the episodes of different writers; {_WHOLE_EPISODES}")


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
    for hook in _WRITE_HOOKS:
        if getattr(type(sampler), hook) is not getattr(Sampler, hook):
            raise TypeError(
                f"{type(sampler).__name__} follows writes through {hook}(), so it would miss those "
                f"of other processes; {_UNIFORM}"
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

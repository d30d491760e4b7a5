"""Which stock parts are right on a shared storage. The others are refused, with an alternative.

docs/torchrl.md gives the same decisions as a table.
"""

from typing import Any, NoReturn

from torchrl.data.replay_buffers import (
    ConsumingSampler,
    ImmutableDatasetWriter,
    PrioritizedSampler,
    PromptGroupSampler,
    RandomSampler,
    RoundRobinWriter,
    Sampler,
    SliceSampler,
    StalenessAwareSampler,
    TensorDictRoundRobinWriter,
)

_UNIFORM = "use RandomSampler, the default, or a LazyMemmapStorage in one process"

# The exact classes become their shared versions, but a subclass counts on their private state.
_INSTEAD = {
    SliceSampler: "SharedSliceSampler or SharedPrioritizedSliceSampler as its base class",
    PrioritizedSampler: "SharedPrioritizedSampler as its base class",
    PromptGroupSampler: "PromptGroupSampler itself",
    StalenessAwareSampler: "StalenessAwareSampler itself, with a staleness_weight_fn",
}
_NEVER = {
    ConsumingSampler: "other processes would not see which rows it has used up; use "
    "consume_after_n_samples when you make the buffer",
}
# A sampler hears of a write only in the process that made it.
_WRITE_HOOKS = ("add", "extend", "mark_update")


def unsupported(what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported on a SharedStorage yet: {advice}")


def refuse_checkpoints(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "the cursor and the priorities are in the storage's checkpoint; use the buffer's method"
    )


def refusal_of_episodes() -> TypeError:
    return TypeError(
        "a buffer with a TensorDictMaxValueWriter keeps single rows, not consecutive steps; store "
        "each episode as one row"
    )


def check_sampler(sampler: Any) -> None:
    for cls, advice in _NEVER.items():
        if isinstance(sampler, cls):
            raise TypeError(
                f"{type(sampler).__name__} cannot be right on a SharedStorage: {advice}"
            )
    ours = next((cls for cls in type(sampler).__mro__ if _is_ours(cls)), Sampler)
    for cls, advice in _INSTEAD.items():
        if isinstance(sampler, cls) and ours is Sampler:
            raise TypeError(
                f"{type(sampler).__name__} would keep its state in one process; use {advice}"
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
    if type(sampler) is not RandomSampler and not isinstance(sampler, PromptGroupSampler):
        raise ValueError(
            f"this buffer is a queue, whose rows come out in order, so a {type(sampler).__name__} "
            "has nothing to choose; leave sampler= out"
        )


def is_round_robin(writer: object) -> bool:
    """Subclasses may place rows otherwise, so only the exact classes count."""
    return type(writer) in (RoundRobinWriter, TensorDictRoundRobinWriter)


def check_foreign_writer(writer: object) -> None:
    if type(writer) is not ImmutableDatasetWriter:
        raise TypeError(
            f"{type(writer).__name__} keeps its cursor in one process, so it would "
            "overwrite other processes' rows; leave writer= out, or use SharedWriter"
        )

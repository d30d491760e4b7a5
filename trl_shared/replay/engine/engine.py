"""All the state that a shared buffer adds to TorchRL's, as the one attribute `_trl_shared`."""

import threading
from typing import Any, NamedTuple

import torch

from trl_shared.layout.keys import Key
from trl_shared.replay.samplers.epochs import Epochs
from trl_shared.replay.samplers.offers import Offer
from trl_shared.replay.transforms.multi_step import MultiStepState
from trl_shared.replay.units.expansion import Expansion
from trl_shared.replay.units.hindsight import Goals
from trl_shared.tensors.allocators import Allocator

# What a copy of the buffer inherits. Pickles hold these names.
_INHERITED = (
    "fields",
    "reduction",
    "rate",
    "own_seed",
    "epoch_restarts",
    "has_warned_of_uniform",
)


class Budget(NamedTuple):
    tokens: int
    key: Any


class ThreadState(threading.local):
    """What a call gives its own draws. TorchRL's `_sample` has no arguments for it."""

    generator: torch.Generator | None = None
    allocator: Allocator | None = None
    budget: Budget | None = None
    waits = False


class Engine:
    def __init__(self, inherited: dict[str, Any] | None = None) -> None:
        self.fields: tuple[str | Key, ...] | None = None  # the keys for the items of tuples
        self.reduction = "max"  # for a handle whose sampler has none
        self.rate: tuple[Any, ...] = None, None, None  # samples_per_insert, min_size, tolerance
        # Of this handle's generator, if it has one, and of the handle's that it is a copy of.
        self.own_seed = self.parents_seed = ""
        # How often the buffer had been emptied when the epoch, and the prefetching, began.
        self.epoch_restarts = self.prefetch_restarts = 0
        self.is_prioritized = self.has_warned_of_uniform = False
        self.has_own_sampler = False  # one whose code is all ours, and that a server can run
        self.multi_step = MultiStepState()
        self.thread = ThreadState()
        self.epochs: Epochs | None = None  # of rows, in a world of several or under a budget
        # Under a budget: what did not fit the last batch, with its source; and how much did.
        self.carried: tuple[object, Offer] | None = None
        self.usual_count = 0
        self.unit: Any = None  # the sample unit that `expansion` carries out
        self.expansion: Expansion | None = None
        self.goals: Goals | None = None
        vars(self).update(inherited or {})

    def inheritance(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _INHERITED}


def inheritance_in(state: dict[str, Any]) -> dict[str, Any]:
    """Takes it out of a pickled buffer's state. Release 0.1 kept it in attributes of the buffer."""
    if (found := state.pop("_trl_shared", None)) is not None:
        return dict(found)
    return {name: state.pop(f"_{name}") for name in _INHERITED if f"_{name}" in state}

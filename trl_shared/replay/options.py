"""The keywords that belong to one handle, and that a storage keeps for its buffers."""

from typing import Any, NamedTuple

import torch

from trl_shared.layout.forms import AS_STACK, STACK, RaggedForm
from trl_shared.replay.samplers.epochs import ALONE, World
from trl_shared.tensors.torch_private import CPU

KEYWORDS = "device", "ragged_as", "padding_side", "padding_value", "rank", "world_size"


class HandleOptions(NamedTuple):
    device: torch.device | None = None  # None for the CPU
    form: RaggedForm = AS_STACK
    world: World = ALONE

    @classmethod
    def checked(
        cls,
        device: Any = None,
        ragged_as: Any = STACK,
        padding_side: Any = "right",
        padding_value: Any = 0,
        rank: Any = None,
        world_size: Any = None,
    ) -> "HandleOptions":
        form = RaggedForm.checked(ragged_as, padding_side, padding_value)
        return cls(_read_device(device), form, World.checked(rank, world_size))

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> "HandleOptions":
        return cls.checked(**{name: keywords.pop(name) for name in KEYWORDS if name in keywords})


def _read_device(device: Any) -> torch.device | None:
    """Naming a device does not touch it."""
    try:
        found = CPU if device in (None, "auto") else torch.device(device)
    except RuntimeError:
        raise ValueError(f'device must be one such as "cpu" or "cuda:0", not {device!r}') from None
    return None if found.type == "cpu" else found

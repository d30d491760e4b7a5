"""One TorchRL replay buffer that any number of processes use at once."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from trl_shared import _old_names

if _TYPE_CHECKING:
    from trl_shared.dataset.dataset import SharedDataset
    from trl_shared.replay.load import load
    from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
    from trl_shared.replay.samplers.slices import SharedPrioritizedSliceSampler, SharedSliceSampler
    from trl_shared.replay.shared_buffer import SharedReplayBuffer, attach
    from trl_shared.replay.storage import SharedStorage
    from trl_shared.replay.units.n_step import NStep
    from trl_shared.replay.writer import SharedWriter
    from trl_shared.shm.segment import unlink

__all__ = [
    "NStep",
    "SharedDataset",
    "SharedPrioritizedSampler",
    "SharedPrioritizedSliceSampler",
    "SharedReplayBuffer",
    "SharedSliceSampler",
    "SharedStorage",
    "SharedWriter",
    "attach",
    "load",
    "unlink",
]

# Names load on first use, as importing torch takes seconds.
_HOMES = {
    "NStep": "replay.units.n_step",
    "SharedDataset": "dataset.dataset",
    "SharedPrioritizedSampler": "replay.samplers.prioritized",
    "SharedPrioritizedSliceSampler": "replay.samplers.slices",
    "SharedReplayBuffer": "replay.shared_buffer",
    "SharedSliceSampler": "replay.samplers.slices",
    "SharedStorage": "replay.storage",
    "SharedWriter": "replay.writer",
    "attach": "replay.shared_buffer",
    "load": "replay.load",
    "unlink": "shm.segment",
}

_old_names.install()


def __getattr__(name: str) -> object:
    if name in ("gym", "hogwild", "numpy", "rpc", "sb3"):
        return _import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Gives a stock buffer the shared methods, by moving it to a subclass of its own class.

TorchRL has no hook for a storage to choose its writer, and many of the buffer's own methods are
wrong across processes. A storage's `attach` runs before the sampler and the writer are made.
"""

import copyreg
import functools
import inspect
import os
import warnings
import weakref
from typing import Any

from torchrl.data import replay_buffers as stock

from trl_shared.dataset.dataset import SharedDataset
from trl_shared.replay import stock_buffers
from trl_shared.replay.buffer import SharedBuffer
from trl_shared.replay.compat.torchrl_private import accept_remote_rref_invocation
from trl_shared.replay.dataset_storage import DatasetStorage, as_member
from trl_shared.replay.ensemble import SharedEnsemble
from trl_shared.replay.tensordict_buffer import SharedTensorDictBuffer
from trl_shared.runtime import callables

# The first stock class that a buffer derives from decides.
_SHARED: dict[type, type] = {
    stock.TensorDictPrioritizedReplayBuffer: stock_buffers.SharedTensorDictPrioritizedBuffer,
    stock.PrioritizedReplayBuffer: stock_buffers.SharedPrioritizedBuffer,
    stock.RateLimitedReplayBuffer: stock_buffers.SharedRateLimitedBuffer,
    stock.HERReplayBuffer: stock_buffers.SharedHERReplayBuffer,
    stock.ReplayBufferEnsemble: SharedEnsemble,
    stock.TensorDictReplayBuffer: SharedTensorDictBuffer,
    stock.ReplayBuffer: SharedBuffer,
}

# The buffers that this very process has built with delayed_init, by their ids.
_delayed_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_delayed_here.clear)


def adopt(buffer: Any) -> None:
    if not isinstance(buffer, SharedBuffer):
        buffer.__class__ = _shared_class(buffer.__class__)
        stock_buffers.take_over(buffer)


def warn_if_made_after_copying(buffer: Any) -> None:
    """For a buffer that is just now making a new, unnamed storage."""
    if buffer._delayed_init and callable(buffer._init_storage) and id(buffer) not in _delayed_here:
        warnings.warn(
            "this buffer was pickled or forked before its storage was made, so each copy now "
            "makes a SharedStorage of its own, and they share no rows; pass delayed_init=False, "
            "or the storage itself",
            RuntimeWarning,
            stacklevel=2,
        )


def adopt_at_construction(storage_class: type) -> None:
    """Turns `delayed_init` off for buffers that are given such a storage; others are unaffected.

    A delayed buffer shows itself to its storage only inside its first call. That call would run
    the stock method, and if it is pickling, would change the class under the pickler.

    An ensemble shows itself to no storage, so it is adopted here; and datasets become storages.
    """
    stock_init = stock.ReplayBuffer.__init__

    def is_ours(part: Any) -> bool:
        if isinstance(part, str):  # an attribute's name, as in trl_shared.SharedStorage
            return part == storage_class.__name__
        return issubclass(part if isinstance(part, type) else type(part), storage_class)

    @functools.wraps(stock_init)
    def init(self: Any, **kwargs: Any) -> None:
        if kwargs.get("delayed_init") or kwargs.get("transform_factory"):
            if any(map(is_ours, callables.references(kwargs.get("storage")))):
                kwargs["delayed_init"] = False
            else:
                _delayed_here[id(self)] = self
        if isinstance(storage := kwargs.get("storage"), SharedDataset):
            kwargs["storage"] = DatasetStorage(storage)
        is_ensemble = isinstance(self, stock.ReplayBufferEnsemble)
        if is_ensemble and any(isinstance(member, SharedBuffer) for member in self._rbs):
            _adopt_ensemble(self)
            kwargs["delayed_init"] = False
        stock_init(self, **kwargs)

    @functools.wraps(ensemble_init := stock.ReplayBufferEnsemble.__init__)
    def init_ensemble(self: Any, *members: Any, **kwargs: Any) -> None:
        ensemble_init(self, *map(as_member, members), **kwargs)

    stock.ReplayBuffer.__init__, stock.ReplayBufferEnsemble.__init__ = init, init_ensemble


def _adopt_ensemble(ensemble: Any) -> None:
    if not isinstance(ensemble, SharedEnsemble):
        ensemble.__class__ = _shared_class(ensemble.__class__)


class _Unannounced:
    """Keeps the new class from a user's `__init_subclass__`, which may fill a registry."""

    def __init_subclass__(cls) -> None:
        pass


@functools.cache
def _shared_class(cls: Any) -> Any:
    base, shared = next(pair for pair in _SHARED.items() if issubclass(cls, pair[0]))
    if cls is base:
        return shared

    def reduce_instance(self: Any, protocol: int) -> Any:
        return _new_instance, (cls,), self.__getstate__()

    namespace = {"__module__": cls.__module__, "__reduce_ex__": reduce_instance}
    # RemoteTensorDictReplayBuffer wraps each stock method to take RRefs, which would hide ours.
    for name in dir(base):
        theirs, ours, inherited = (getattr(owner, name) for owner in (cls, shared, base))
        if callable(inherited) and theirs is not inherited and ours is not inherited:
            is_passed_on = name in ("add", "extend", "update_priority")  # without our keywords
            remote = getattr(stock.RemoteTensorDictReplayBuffer if is_passed_on else base, name)
            if inspect.unwrap(theirs) in (inspect.unwrap(inherited), inspect.unwrap(remote)):
                namespace[name] = accept_remote_rref_invocation(ours)

    # No module holds the new class, so a metaclass of its own tells pickle how to find it.
    metaclass = type("SharedMeta", (type(cls),), {})
    copyreg.pickle(metaclass, lambda _: (_shared_class, (cls,)))
    # The user's overrides come before ours.
    return metaclass(cls.__name__, (_Unannounced, cls, shared), namespace)


def _new_instance(cls: Any) -> Any:
    return object.__new__(_shared_class(cls))

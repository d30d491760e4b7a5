"""Makes a buffer that is a Ray actor answer with the shared methods.

Ray looks an actor's methods up in its class before the actor is built, and so before a storage can
move it to a subclass. A method that only calls `super()` follows the instance's class instead.
"""

import functools
import inspect
from typing import Any

from torchrl.data import ReplayBuffer

_ITEM_METHODS = "__getitem__", "__setitem__", "__len__"


def forward_actor_methods() -> None:
    """For `as_remote`, which `RayReplayBuffer` uses too. Other storages notice no difference."""
    as_remote = vars(ReplayBuffer)["as_remote"].__func__

    @functools.wraps(as_remote)
    def forwarding_as_remote(cls: type, *arguments: Any, **keywords: Any) -> Any:
        return as_remote(_forwarding(cls), *arguments, **keywords)

    ReplayBuffer.as_remote = classmethod(forwarding_as_remote)


def _forwarding(cls: Any) -> Any:
    subclass = type(cls)(cls.__name__, (cls,), {"__module__": cls.__module__})

    def forward(name: str) -> Any:
        @functools.wraps(getattr(cls, name))
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            return getattr(super(subclass, self), name)(*arguments, **keywords)

        return method

    for name in dir(cls):
        is_public = name[0] != "_" or name in _ITEM_METHODS
        if is_public and inspect.isfunction(inspect.getattr_static(cls, name)):
            setattr(subclass, name, forward(name))
    return subclass

"""Reaches a buffer on another machine."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from trl_shared.rpc.connecting import connect
    from trl_shared.rpc.serving import serve

__all__ = ["connect", "serve"]

# A client's first request can import this package in several handler threads of a worker at once.
# Importing TorchRL that way deadlocks, so these load on first use.
_HOMES = {"connect": "connecting", "serve": "serving"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

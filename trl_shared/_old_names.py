"""Lets pickles of release 0.1 find the classes and functions that have moved since."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By their old module: the new one, and the names that have changed too.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "replay.adoption": ("replay.class_swap", {}),
    "replay.dataset": ("dataset.dataset", {}),
    "replay.rows": ("rows.rows", {}),
    "ring.ring": ("ring.local.ring", {"Ring": "LocalRing"}),
    "rpc.fallback": ("net.client.same_host", {}),
    "rpc.remote_ring": ("net.client.ring", {}),
    "rpc.session": ("net.client.session", {}),
    "rpc.shards": ("ring.sharded.shard_set", {"ShardedRing": "ShardSet"}),
    "rpc.zeromq": ("net.zeromq", {}),
    "rpc.zeromq.access": ("net.zeromq.auth", {}),
    "rpc.zeromq.addresses": ("net.zeromq.addresses", {}),
    "rpc.zeromq.link": ("net.zeromq.link", {}),
}
_PREFIX = "trl_shared."


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: Any) -> ModuleSpec | None:
        is_ours = fullname.startswith(_PREFIX) and fullname.removeprefix(_PREFIX) in _MOVED
        return ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        home, renamed = _MOVED[module.__name__.removeprefix(_PREFIX)]
        names = vars(importlib.import_module(_PREFIX + home))
        vars(module).update(
            names | vars(module) | {old: names[new] for old, new in renamed.items()}
        )


def install() -> None:
    sys.meta_path.append(_OldModules())

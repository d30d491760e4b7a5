"""Makes the names of TorchRL's lazy storages mean SharedStorage, and notes each use of one.

Python imports this file as it starts, if its folder is on PYTHONPATH. So it reaches spawned
children and Ray's workers too. It imports nothing large, as most of Ray's processes need no torch.
"""

import functools
import importlib.machinery
import os
import sys
import weakref

NAMES = "LazyTensorStorage", "LazyMemmapStorage"
EXPORTERS = "torchrl.data", "torchrl.data.replay_buffers", "torchrl.data.replay_buffers.storages"
USES = os.environ["UPSTREAM_USES"]


def swap_names(_):
    # The names resolve on first use, as it may be trl_shared that is importing TorchRL.
    def resolve(name):
        if name not in NAMES:
            raise AttributeError(name)
        from trl_shared import SharedStorage

        return SharedStorage

    for exporter in map(sys.modules.get, EXPORTERS):
        for name in NAMES:
            # TorchRL keeps the stock classes for its own needs, and pickle must still find them.
            vars(exporter).pop(name).__module__ = f"{EXPORTERS[-1]}.tensor"
        exporter.__getattr__ = resolve


def note(event):
    with open(USES, "a") as file:
        file.write(f"{event} {os.getpid()}\n")


def note_uses(module):
    make, append = module.Rows.__init__, module.Rows.append
    last_writer = weakref.WeakKeyDictionary()

    @functools.wraps(make)
    def noting_make(rows, *arguments, **keywords):
        note("made")
        make(rows, *arguments, **keywords)

    @functools.wraps(append)
    def noting_append(rows, *arguments, **keywords):
        slots = append(rows, *arguments, **keywords)
        if slots.numel() and last_writer.get(rows) != os.getpid():
            last_writer[rows] = os.getpid()
            note("wrote")
        return slots

    module.Rows.__init__, module.Rows.append = noting_make, noting_append


AFTER_IMPORT = {"torchrl.data": swap_names, "trl_shared.rows.rows": note_uses}


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        AFTER_IMPORT[self.name](module)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)

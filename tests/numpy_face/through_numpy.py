"""A buffer whose writes, uniform samples and counts all go through the NumPy face."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torchrl.data import RandomSampler

from trl_shared import SharedReplayBuffer
from trl_shared.numpy import ReplayBuffer
from trl_shared.numpy.buffer import Handle
from trl_shared.replay.engine import labels


def as_arrays(data):
    if is_non_tensor(data):
        return data.tolist()
    if isinstance(data, LazyStackedTensorDict) and data.stack_dim == 0:
        return list(map(as_arrays, data.tensordicts))
    if isinstance(data, TensorDictBase) and data.batch_size == (0,):
        return []
    if isinstance(data, TensorDictBase | dict):
        return {key: as_arrays(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(as_arrays, data))
    if isinstance(data, torch.Tensor) and data.is_nested:
        return as_arrays(list(data.unbind()))
    if getattr(data, "dtype", None) is torch.bfloat16:
        return data.view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)
    return data.numpy(force=True) if isinstance(data, torch.Tensor) else data


class ThroughNumpy(SharedReplayBuffer):
    """What only torch's side can do, such as a transform, is left to that."""

    def face(self):
        store = self._storage._rows.store
        if (face := vars(self).get("_face")) is None or face._store is not store:
            keywords = {"priority_key": self.priority_key, "fields": self._trl_shared.fields}
            face = self._face = ReplayBuffer._on(
                store, Handle(dim_extend=self.dim_extend, **keywords)
            )
        face._streams = self._writer._streams
        return face

    def __getstate__(self):
        return super().__getstate__() | {"_face": None}

    def _write(self, method, data, **options):
        if len(self._transform):
            return getattr(super(), method)(data, **options)
        index = getattr(self.face(), method)(as_arrays(data), **options)
        labels.label(self, data, torch.as_tensor(index), method == "extend")
        return index if type(index) is int else torch.from_numpy(index)

    def add(self, data, **options):
        return self._write("add", data, **options)

    def extend(self, data, **options):
        return self._write("extend", data, **options)

    def sample(self, batch_size=None, *arguments, **options):
        layout = self._storage._rows.known_layout
        is_plain = type(self._sampler) is RandomSampler and not len(self._transform)
        is_plain &= not (
            self._rng or self._prefetch or self._storage._read_device or self._sample_unit
        )
        is_plain &= not (layout and self._storage._rows.refresh().schema.varying)
        if arguments or options.keys() - {"wait", "timeout"} or not is_plain:
            return super().sample(batch_size, *arguments, **options)
        found = self.face().sample(
            self._batch_size if batch_size is None else batch_size, **options
        )
        return TensorDict(found, len(found["index"]), device="cpu")

    def __len__(self):
        return len(self.face())

    def stats(self):
        return self.face().stats() | {"prefetch_queue_size": len(self._prefetch_queue)}

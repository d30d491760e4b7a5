"""`SharedParameters`: a ring whose rows are the versions of a module's tensors."""

import itertools
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_shared.ring import versions
from trl_shared.ring.interface import PARAMETERS, Ring
from trl_shared.ring.limits import NO_LIMIT
from trl_shared.ring.local import files
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Column, Schema
from trl_shared.runtime.deadline import Deadline, check_timeout
from trl_shared.shm.segment import Segment
from trl_shared.tensors.allocators import has_memory
from trl_shared.tensors.threads import on_one_thread

# By a module's id: the ring and the version that it was last given, and what forgets that.
_pulled: dict[int, tuple[str, int, object]] = {}


class SharedParameters:
    """The latest version of a module's parameters and buffers, for every process to pull.

    Passing it to another process shares it, and `trl_shared.rpc.serve` takes it too.

    A publisher that is killed leaves the last version readable. The tensors are stored twice, and
    once more for each publish that overlaps another.

    Args:
        module: its tensors are version 0, and fix the names, shapes and dtypes.
        name: opens this user's parameters of that name, which keep their version, or creates them.
            They then last until `trl_shared.unlink(name)` or a reboot.

    Example:
        >>> import torch
        >>> from trl_shared.hogwild import SharedParameters
        >>> learner, actor = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        >>> weights = SharedParameters(learner)
        >>> weights.publish(learner), weights.pull(actor)
        (1, 1)
        >>> torch.equal(actor.weight, learner.weight)
        True
    """

    def __init__(self, module: nn.Module, *, name: str | None = None) -> None:
        tensors = _tensors_of(module)
        columns = tuple(map(_column_of, tensors.values()))
        self._create(Schema.fitted(versions.SETTINGS, (), columns, list(tensors)), tensors, name)
        self._ordered(tensors)

    def _create(self, schema: Schema, tensors: dict[str, Tensor], name: str | None) -> None:
        def fill(segment: Segment) -> None:
            self._ring: Ring = LocalRing(segment, kind=PARAMETERS)
            self._ring.define(schema, 1)
            self._publish(tensors, None)

        create_files = partial(files.create_files, PARAMETERS, versions.SETTINGS, NO_LIMIT, {})
        if name is None:
            fill(Segment.create(create_files))
        else:
            self._ring = LocalRing(
                Segment.find_or_create(name, create_files, fill), kind=PARAMETERS
            )

    @classmethod
    def _on(cls, ring: Ring) -> "SharedParameters":
        parameters = cls.__new__(cls)
        parameters._ring = ring
        return parameters

    @property
    def version(self) -> int:
        """The latest."""
        return versions.latest(self._ring)

    @property
    def transport(self) -> str:
        """How this handle reaches the tensors: "shm" or "network"."""
        return self._ring.transport

    def publish(self, module: nn.Module, *, timeout: float | None = None) -> int:
        """Makes the module's tensors the latest version, atomically, and returns it."""
        check_timeout(timeout)
        version = self._publish(_tensors_of(module), timeout)
        _pulled.pop(id(module), None)  # it may have been trained since
        return version

    def _publish(self, tensors: dict[str, Tensor], timeout: float | None) -> int:
        ordered = Deadline(timeout).run(self._ordered, tensors)
        sources = [
            t if _is_contiguous(t) else on_one_thread(partial(_plain_copy, t)) for t in ordered
        ]
        return self._ring.append(list(map(Tensor.data_ptr, sources)), 1, timeout=timeout)

    def pull(self, module: nn.Module, *, force: bool = False, timeout: float | None = None) -> int:
        """Copies the latest version into the module, in place, and returns that version.

        It copies nothing if the module has that version. A pull that raises may leave the module
        half written, which the next one repairs. A remote pull is one round trip, or two for a new
        version.

        Args:
            force: copy even if the module was last given this version, as you have changed it.
            timeout: seconds to wait for a server's answers.
        """
        if timeout is not None:
            return Deadline(timeout).run(partial(self.pull, module, force=force))
        version, last = self.version, _pulled.get(key := id(module))
        if last and last[1] == version and last[0] == self._ring.id and not force:
            return version
        tensors = self._ordered(_tensors_of(module))
        _pulled.pop(key, None)  # if the copy is interrupted, the next pull makes it anew
        version = self._read(version, tensors)
        _pulled[key] = self._ring.id, version, weakref.ref(module, lambda _: _pulled.pop(key, None))
        return version

    def _read(self, version: int, tensors: list[Tensor]) -> int:
        """That version, or one that has replaced it."""
        targets = [t if _is_contiguous(t) else _new(_column_of(t)) for t in tensors]
        version = versions.read(self._ring, version, list(map(Tensor.data_ptr, targets)))
        for tensor, target in zip(tensors, targets, strict=True):
            if target is not tensor:
                on_one_thread(partial(tensor.detach().copy_, target))
        # So that autograd refuses a backward pass through the old values.
        torch.autograd.graph.increment_version(tensors)
        return version

    def _ordered(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        """As the columns are, having checked that they are the same (G5)."""
        schema = self._ring.require_schema()
        if odd := sorted(tensors.keys() ^ set(schema.structure)):
            raise KeyError(
                f"{odd[:5]} {'is' if len(odd) == 1 else 'are'} in only one of this module and the "
                "shared parameters; pass a module of the same kind, without any wrapper of DDP or "
                "torch.compile"
            )
        for name, column in zip(schema.structure, schema.columns, strict=True):
            tensor = tensors[name]
            if tensor.shape != column.shape or tensor.dtype is not getattr(torch, column.dtype):
                raise ValueError(
                    f"{name!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, but the shared "
                    f"one is torch.{column.dtype} of shape {column.shape}; pass a module of the "
                    "same kind and dtype"
                )
        return [tensors[name] for name in schema.structure]

    def close(self) -> None:
        """Detaches this handle. Other processes go on."""
        self._ring.close()

    def __enter__(self) -> "SharedParameters":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedParameters":
        """Independent ones, whose version 0 is the latest of these."""
        schema, clone = self._ring.require_schema(), self._on(self._ring)
        tensors = dict(zip(schema.structure, map(_new, schema.columns), strict=True))
        self._read(self.version, list(tensors.values()))
        clone._create(schema, tensors, None)
        return clone

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self._ring.name!r}, transport={self.transport!r})"


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"pass the torch.nn.Module itself, not a {type(module).__name__}")
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    for name, tensor in tensors.items():
        is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
        if nn.parameter.is_lazy(tensor) or not is_dense:
            raise TypeError(
                f"{name!r} is lazy, sparse, quantized or on the meta device; run a lazy module "
                "once first, and keep the others dense"
            )
        if type(tensor.data) is Tensor and not has_memory(tensor):
            raise TypeError(f"{name!r} has no memory, as its storage was freed; gather it first")
    return tensors


def _column_of(tensor: Tensor) -> Column:
    return Column(str(tensor.dtype).removeprefix("torch."), tensor.itemsize, (*tensor.shape,))


def _new(column: Column) -> Tensor:
    return torch.empty(column.shape, dtype=getattr(torch, column.dtype), device="cpu")


def _is_contiguous(tensor: Tensor) -> bool:
    """Whether its memory is just its values, in order."""
    is_view = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.is_contiguous() and not is_view and tensor.data_ptr() != 0


def _plain_copy(tensor: Tensor) -> Tensor:
    return _new(_column_of(tensor)).copy_(tensor.detach())

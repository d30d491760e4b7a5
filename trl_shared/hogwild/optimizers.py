"""torch's optimizers, with their state in shared memory and their gradients in each process."""

import copy
import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trl_shared._native import core
from trl_shared.hogwild import storages
from trl_shared.ring.packed import offsets
from trl_shared.ring.schema import WORD
from trl_shared.shm.memory import new_memory
from trl_shared.shm.segment import Segment
from trl_shared.tensors.threads import on_one_thread, on_safe_threads

_Group = dict[str, Any]

_live: weakref.WeakSet["_Shared"] = weakref.WeakSet()


class _Shared(torch.optim.Optimizer):
    """Comes before a torch optimizer among the bases, and leaves the update rule to that."""

    _homes: list[tuple[Segment, list[str]]]  # per group: its segment, and its moments' names
    _is_unused_copy = False

    @staticmethod
    def _moments(group: _Group) -> list[str]:
        raise NotImplementedError

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def add_param_group(self, param_group: _Group) -> None:
        """Only this process, and those that get the optimizer from it later, have the group."""
        super().add_param_group(param_group)
        try:
            self._share(self.param_groups[-1])
        except BaseException:
            self.param_groups.pop()
            raise

    def _share(self, group: _Group) -> None:
        if group["differentiable"] or not all(p.is_cpu for p in group["params"]):
            raise ValueError(
                f"{type(self).__name__} needs parameters on the CPU, and differentiable=False; "
                "train on a GPU with torch.optim, and send the weights with SharedParameters"
            )
        moments = self._moments(group)
        home = new_memory("optimizer", _offsets(group, moments)[-1] + 1), moments
        for parameter in group["params"]:
            on_one_thread(parameter.share_memory_)
        self._map(group, *home)
        self._homes = [*getattr(self, "_homes", ()), home]
        self._keep_gradients_private()
        _live.add(self)

    def _map(self, group: _Group, segment: Segment, moments: list[str]) -> None:
        *starts, end = _offsets(group, moments)
        storage, places = storages.storage_of(segment, end + 1), iter(starts)

        def next_like(model: Tensor) -> Any:
            strides = torch.empty_like(model, device="meta").stride()
            empty: Any = model.detach().new_empty(0)
            return empty.set_(storage, next(places) // model.itemsize, model.shape, strides)

        for parameter in group["params"]:
            self.state[parameter] = {"step": next_like(torch.tensor(0, device="cpu"))}
            self.state[parameter].update({name: next_like(parameter) for name in moments})

    def _keep_gradients_private(self) -> None:
        # `Module.share_memory` shares the gradients that exist too.
        for parameter in self._parameters():
            if (grad := parameter.grad) is not None and not grad.is_sparse and grad.is_shared():
                parameter.grad = on_one_thread(grad.clone)

    # Steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies this process's gradients to the shared parameters, with no lock."""
        rule: Any = super().step.__func__  # type: ignore[attr-defined]
        # torch has wrapped this method to run the hooks, and they must not run twice.
        loss = on_safe_threads(rule.__wrapped__ if hasattr(rule, "hooked") else rule, self, closure)
        if self._is_unused_copy and all(p.grad is None for p in self._parameters()):
            warnings.warn(
                "no parameter of this optimizer has a gradient. If the model was pickled apart "
                "from it, that is a copy; send both in one object, such as (model, optimizer)",
                RuntimeWarning,
                stacklevel=3,
            )
        self._is_unused_copy = False
        return loss

    def _accelerator_graph_capture_health_check(self) -> None:
        """torch's would initialise CUDA, which breaks forked workers. These steps use the CPU."""

    _cuda_graph_capture_health_check = _accelerator_graph_capture_health_check  # its older name

    def _init_group(self, group: _Group, *lists: list[Tensor]) -> Any:
        """torch would count a step with a read and a write, and lose some. It counts a copy."""
        has_complex = super()._init_group(group, *lists)  # type: ignore[misc]
        steps = lists[-1]
        steps[:] = [_as_torch_counts(core.add_to(step.data_ptr(), 1) - 1) for step in steps]
        return has_complex

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """A private copy, which the torch optimizer can load too."""
        saved = super().state_dict()
        saved["state"] = {
            number: {name: on_one_thread(value.clone) for name, value in state.items()}
            | {"step": _as_torch_counts(steps)}
            for number, state in saved["state"].items()
            if (steps := int(state["step"]))
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The moments and step counts reach every process; the groups' settings stay here."""
        shared, groups = self.state, self.param_groups
        try:
            on_one_thread(lambda: super(_Shared, self).load_state_dict(state_dict))
            self._check_fits(shared)
        except BaseException:
            self.state, self.param_groups = shared, groups
            raise
        loaded, self.state = self.state, shared
        on_one_thread(lambda: self._fill_from(loaded))

    def _check_fits(self, shared: dict[Tensor, Any]) -> None:
        for group, (_, moments) in zip(self.param_groups, self._homes, strict=True):
            if self._moments(group) != moments:
                raise ValueError(
                    f"the saved optimizer keeps {self._moments(group)}, but this one {moments}; "
                    "build it with the same amsgrad, momentum and centered"
                )
        for parameter in self._parameters():
            given, needed = (
                {name: tuple(value.shape) for name, value in state[parameter].items()}
                for state in (self.state, shared)
            )
            if given and given != needed:
                raise ValueError(
                    f"the saved state has the shapes {given}, but {needed} are needed; load it "
                    "into an optimizer of the same kind, on the same model"
                )

    def _fill_from(self, source: dict[Tensor, Any]) -> None:
        for parameter in self._parameters():
            for name, tensor in self.state[parameter].items():
                tensor.copy_(source[parameter].get(name, 0))

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        places = [storages.place_of(parameter) for parameter in self._parameters()]
        homes = {"state": defaultdict(dict), "_homes": self._homes, "places": places}
        return super().__getstate__() | homes

    def __setstate__(self, state: dict[str, Any]) -> None:
        places = state.pop("places", None)
        super().__setstate__(state)
        if places is None:  # called by load_state_dict
            return
        for parameter, place in zip(self._parameters(), places, strict=True):
            if place and not parameter.is_shared():
                storages.move_to(parameter, place)
        for group, home in zip(self.param_groups, self._homes, strict=True):
            self._map(group, *home)
        self._is_unused_copy = True
        _live.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shared":
        clone = memo[id(self)] = type(self).__new__(type(self))
        plain: dict[str, Any] = super().__getstate__() | {"state": defaultdict(dict)}
        clone.__setstate__(on_one_thread(lambda: copy.deepcopy(plain, memo)))
        for group in clone.param_groups:
            clone._share(group)
        pairs = zip(clone._parameters(), self._parameters(), strict=True)
        on_one_thread(lambda: clone._fill_from({new: self.state[old] for new, old in pairs}))
        return clone


class SharedAdam(_Shared, torch.optim.Adam):
    """`torch.optim.Adam` for Hogwild training, with the same arguments.

    It moves the parameters to shared memory. They, the moments and the step counts are the same
    in every process that gets the optimizer. Gradients and settings, such as `lr`, are each
    process's own.

    Parameters must be on the CPU. A module's buffers, such as batch norm's, are shared only after
    `model.share_memory()`. In one process it matches torch's step for step, and each loads the
    other's `state_dict`.

    With Ray or a plain pickle, send `(model, optimizer)` as one object, as a model that is pickled
    alone is a copy. The process that made the pickle must live until it is loaded.

    Example:
        >>> import pickle, torch
        >>> from trl_shared.hogwild import SharedAdam
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = SharedAdam(model.parameters(), lr=0.1)
        >>> their_model, theirs = pickle.loads(pickle.dumps((model, optimizer)))
        >>> their_model(torch.ones(1)).backward()
        >>> theirs.step()
        >>> optimizer.state[model.bias]["step"], torch.equal(model.bias, their_model.bias)
        (tensor(1), True)
    """

    @staticmethod
    def _moments(group: _Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])


class SharedRMSprop(_Shared, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, shared as `SharedAdam` is.

    With `centered=True` and several workers, a lost update can make a variance negative, and a
    parameter NaN.

    Example:
        >>> import torch
        >>> from trl_shared.hogwild import SharedRMSprop
        >>> model = torch.nn.Linear(1, 1)
        >>> SharedRMSprop(model.parameters()).state[model.bias]["square_avg"].is_shared()
        True
    """

    @staticmethod
    def _moments(group: _Group) -> list[str]:
        momentum = ["momentum_buffer"] * (group["momentum"] > 0)
        return ["square_avg", *momentum] + ["grad_avg"] * bool(group["centered"])


def _offsets(group: _Group, moments: list[str]) -> list[int]:
    """For each parameter, of its step count and then of its moments."""
    return offsets([size for p in group["params"] for size in (WORD, *[p.nbytes] * len(moments))])


def _as_torch_counts(steps: int) -> Tensor:
    dtype = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
    return torch.scalar_tensor(steps, dtype=dtype, device="cpu")


def _before_fork() -> None:
    for optimizer in list(_live):
        optimizer._keep_gradients_private()


os.register_at_fork(before=_before_fork)

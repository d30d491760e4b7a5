"""Opens what a stock buffer's or storage's `state_dict` returned."""

from collections.abc import Mapping
from typing import Any

from tensordict import NonTensorData, TensorDict
from torch import Tensor

from trl_shared.checkpoint.stock import compressed, sampling
from trl_shared.checkpoint.stock.hints import Hints
from trl_shared.checkpoint.stock.source import Record, Saved, Stock, source_of
from trl_shared.checkpoint.stock.stored import (
    USE_TORCHRL,
    Listed,
    Stored,
    Tensors,
    Unsupported,
    ensemble_error,
    no_rows,
)


def open_state_dict(state: dict[str, Any], labelled: bool, hints: Hints) -> Stock:
    if not state.keys() & {"_writer", "_sampler", "_transforms"}:
        return source_of(Saved(_stored(state, hints), {}, {}, {}), labelled, hints)
    buffer, writer = (
        {key.lstrip("_"): value for key, value in part.items()}
        for part in (state, state["_writer"])
    )
    sampler = state["_sampler"]
    consumer = sampler if "_live_mask" in sampler else {}
    saved = Saved(_stored(state["_storage"], hints), buffer, writer, consumer)
    source = source_of(saved, labelled, hints)
    source.handle["transform"] = state["_transforms"]
    if state.get("_rng"):
        sampling.add_generator(source, state["_rng"][0])
    if "_sum_tree" in sampler:
        sampling.add_priorities(source, sampler, sampler["_sum_tree"].__getitem__)
    elif sampler and not consumer and "drop_last" not in sampler:
        sampling.leave_out()
    return source


def _stored(state: dict[str, Any], hints: Hints) -> Stored:
    if "0" in state:
        raise ensemble_error()
    if "_backend" in state:
        raise Unsupported(f"this state dict only names the server that has its rows; {USE_TORCHRL}")
    if isinstance(data := state["_storage"], list):
        if "_metadata" in state:
            return compressed.from_state_dict(state)
        return Listed([row for row in data if row is not None], lambda row: _rebuilt(row, 0))
    return Tensors(_rebuilt(data, hints.ndim or 1), state["_len"]) if state["_len"] else no_rows()


def _rebuilt(state: Any, ndim: int) -> Any:
    """The TensorDict whose state dict this is, on the same memory. Anything else as it is.

    tensordict's own `load_state_dict` drops text, and gives nested TensorDicts no batch size of
    their own if the state dict has lost its `_metadata`, as a copy made with `dict` has.
    """
    if not isinstance(state, Mapping):
        return state
    if records := getattr(state, "_metadata", None):
        return _with_records(state, records)
    values = {key: value for key, value in state.items() if key not in ("__batch_size", "__device")}
    data = TensorDict({key: _rebuilt(value, ndim) for key, value in values.items()})
    shape = next((v.shape[:ndim] for v in data.values(True, True) if isinstance(v, Tensor)), ())
    data.batch_size = state.get("__batch_size", shape)
    return data.unflatten_keys(".")


def _with_records(state: Record, records: Mapping[str, Record]) -> Any:
    """`records` has an entry for each container, which tells the dots that are part of a key."""
    nodes: dict[str, Any] = {}

    def put(path: str, value: Any) -> None:
        parent = max((p for p in nodes if path.startswith(f"{p}.")), key=len, default="")
        nodes[parent].set(path.removeprefix(f"{parent}.") if parent else path, value)

    for path in sorted(records, key=len):
        shape, fields = records[path]["batch_size"], records[path].get("_non_tensor", {})
        if fields.get("_is_non_tensor"):
            node = NonTensorData(fields["data"], batch_size=shape)
        else:
            node = TensorDict(batch_size=shape)
            for name, value in fields.items():  # a tensorclass's
                if value is not None:
                    node.set_non_tensor(name, value)
        if path:
            put(path, node)
        nodes[path] = node
    for path, tensor in state.items():
        put(path, tensor)
    return nodes[""]

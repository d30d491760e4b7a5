"""Tensors as plain memory."""

import torch
from torch import Tensor

from trl_shared.layout.keys import Key
from trl_shared.layout.values import casts
from trl_shared.tensors.allocators import has_memory
from trl_shared.tensors.threads import on_one_thread

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def as_bits(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that all of torch's copying and indexing supports."""
    return tensor.view(_BITS[tensor.element_size()]) if isinstance(tensor, Tensor) else tensor


def dense(tensor: Tensor, key: Key) -> Tensor:
    if tensor.is_nested:
        raise casts.ragged(key, "it is a nested tensor", is_meant=True)
    if tensor.is_meta or tensor.is_quantized:
        raise casts.not_numbers("a meta or quantized tensor", key)
    is_strided, is_cpu = tensor.layout is torch.strided, tensor.is_cpu
    if is_strided and (is_cpu or tensor.is_cuda) and not has_memory(tensor):
        raise casts.not_numbers(f"a {type(tensor).__name__} with no memory of its own", key)
    if not (is_strided and is_cpu) or tensor.is_conj() or tensor.is_neg():
        tensor = on_one_thread(
            lambda: tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        )
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor
    return tensor.detach().as_subclass(Tensor)

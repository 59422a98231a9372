"""Which tensors are no more than strides over memory, and the plain forms of the others."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C
_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_transformed = getattr(getattr(_C, "_functorch", None), "is_functorch_wrapped_tensor", None)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_sparse(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided or tensor.is_nested or tensor.is_mkldnn
    return type(tensor) in _TYPES and not is_dense and (tensor.is_cuda or tensor.is_cpu)


def why_not_plain(tensor: torch.Tensor) -> str | None:
    """What it is, in the plural. A subclass that leaves operators alone counts as plain here."""
    if type(tensor) not in _TYPES and _C._dispatch_keys(tensor).has(_C.DispatchKey.Python):
        return "traced or wrapped tensors"
    if not is_strided(tensor):
        return "nested, sparse or quantized tensors"
    if _is_transformed and _is_transformed(tensor):
        return "tensors under torch.func"
    if not tensor.is_cuda and not tensor.is_cpu:
        return f"{tensor.device.type} tensors"
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in memory of its own, and reading them runs none of a user's code."""
    if type(tensor) not in _TYPES or why_not_plain(tensor):
        return False
    return bool(_C._has_storage(tensor)) and not tensor._is_zerotensor()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Where it is, and with no needless copy. A complex one gets a last axis of two."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()  # Few operators take float8.
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

"""One run with simulated rounding in its real dtypes, for a program that has no reference."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.backend import flags
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.noise import rounding
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.tensors.plain import is_strided
from torchrepro.worker.tensors.trees import tensors_in, with_tensors

_ROUNDS = (Kind.BASIC, Kind.FUNCTION, Kind.PRODUCT, Kind.GENERAL)
_IN_CUDNN = {Family.CONVOLUTION: "conv", Family.RECURRENT: "rnn"}
_USUAL_TERMS = 1024.0
_INEXACT = 1 + 2.0**-40


def format_of(call: OpCall, results: list[torch.Tensor]) -> str:
    """The coarsest format in which an operator worked."""
    floats = [each for each in (*call.tensors, *results) if precision.is_float(each.dtype)]
    names = {precision.of_dtype(each.dtype) for each in floats}
    if "float32" in names and call.kind in (Kind.PRODUCT, Kind.GENERAL):
        device, family = floats[0].device.type, call.traits.family
        if rounding.product_family(call) or family in (Family.ATTENTION, Family.RECURRENT):
            names.add(flags.matmul_format(device))
        if family in _IN_CUDNN and device == "cuda" and flags.uses_tf32(_IN_CUDNN[family]):
            names.add("tf32")
    return precision.coarsest(names, "float64")


def with_noise(call: OpCall, strength: float) -> Any:
    """Run an operator in its own dtypes, as another sound kernel might."""
    is_usual = call.operator.is_aten and all(map(is_strided, call.tensors))
    if call.kind not in _ROUNDS or not (is_usual and call.floats):
        return call.run()
    device = call.floats[0].device.type
    if device == "meta":
        return call.run()
    is_cuda = device == "cuda"
    kernels = KernelPrecision(device=device, transforms_convolutions=is_cuda)
    noise = rounding.Rounding(kernels, strength)
    stored, multiplied = precision.of_dtype(call.floats[0].dtype), format_of(call, [])
    returned = None if call.written else call.run()
    with isolated():
        wide = call.mapped(_widened)
        terms = _terms(call, tensors_in(returned))
        inner = stored if rounding.product_family(call) else multiplied
        moved = noise.on_inputs(wide, inner, multiplied, terms)
        changes = {
            name: _narrowed(value, call.arguments[name])
            for name, value in moved.arguments.items()
            if value is not wide.arguments[name]
        }
    if call.written:
        returned = call.changed(changes).run()
    elif changes:
        with contextlib.suppress(RuntimeError):  # The noise took an argument out of its domain.
            returned = call.changed(changes).run()
    with isolated():
        for result in {id(each): each for each in (*call.written, *tensors_in(returned))}.values():
            if precision.is_float(result.dtype) and result.layout is torch.strided:
                # Another release may reach even an exact result by other steps, which round.
                lanes = [_widened(result) * _INEXACT for _ in range(2)]
                own = precision.of_dtype(result.dtype)
                with contextlib.suppress(RuntimeError):  # It is expanded, or of an unusual shape.
                    noise.on_result(wide, lanes, None, own, multiplied, terms)
                    with torch.inference_mode(result.is_inference()):
                        result.data.copy_(lanes[1])
    return returned


def _terms(call: OpCall, results: list[torch.Tensor]) -> float:
    try:
        return call.terms(results)
    except (IndexError, KeyError):
        return _USUAL_TERMS


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(precision.widest(tensor.dtype))


def _narrowed(wide: Any, like: Any) -> Any:
    pairs = zip(tensors_in(wide), tensors_in(like))
    return with_tensors(wide, (each.to(original.dtype) for each, original in pairs))

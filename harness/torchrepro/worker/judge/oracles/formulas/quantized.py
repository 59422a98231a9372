"""Operators on quantized tensors, as the same on the numbers that those stand for."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from torchrepro.worker.judge.calls.op_call import OpCall

Form = Callable[..., Any]
"""It takes the operator's arguments in their order."""

_PACKED = torch.ops.quantized


def real_values(x: torch.Tensor) -> Any:
    """In float64, and not by torch's own `dequantize`."""
    if not x.is_quantized:
        return x.detach().double() if x.is_floating_point() else x
    step, zero = levels(x)
    return (x.int_repr().view(x.shape).double() - zero) * step


def levels(x: torch.Tensor) -> tuple[Any, Any]:
    """The step from one to the next, and the one that stands for zero."""
    if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return x.q_scale(), x.q_zero_point()
    shape = [-1 if axis == x.q_per_channel_axis() else 1 for axis in range(x.dim())]
    return x.q_per_channel_scales().view(shape), x.q_per_channel_zero_points().view(shape)


def form_of(call: OpCall) -> Form | None:
    namespace, _, name = call.name.rpartition("::")
    if name.startswith("quantized_"):
        namespace, name = name.split("_", 1)
    if not namespace:
        return _itself if call.traits.requantizes else call.operator.function
    if namespace != "quantized" or name in _FORMS:
        return _FORMS[name] if namespace == "quantized" else None
    form = _FORMS.get(re.sub("_relu|_dynamic|_fp16", "", name))
    return (lambda *given: form(*given).relu()) if form and "_relu" in name else form


def error_of_its_input(call: OpCall) -> Any:
    """A dynamic layer rounds its input to 7 or 8 bits, by half a level at most."""
    if call.name not in ("quantized::linear_dynamic", "quantized::linear_relu_dynamic"):
        return 0.0
    x, packed = list(call.arguments.values())[:2]
    step = float(x.max().clamp(min=0) - x.min().clamp(max=0)) / 127
    return real_values(_PACKED.linear_unpack(packed)[0]).abs().sum(1) * step


def _itself(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _linear(x: torch.Tensor, packed: Any, *_: Any) -> torch.Tensor:
    weight, bias = _PACKED.linear_unpack(packed)
    return F.linear(x, real_values(weight), None if bias is None else real_values(bias))


def _convolution(name: str, rank: int) -> Form:
    def form(x: torch.Tensor, packed: Any, *_: Any) -> torch.Tensor:
        weight, bias = getattr(_PACKED, f"{name}_unpack")(packed)
        steps = (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
        stride, padding, dilation, more = (each[-rank:] for each in steps)
        given = (
            x,
            real_values(weight),
            None if bias is None else real_values(bias),
            stride,
            padding,
        )
        return torch.convolution(*given, dilation, packed.transpose(), more, packed.groups())

    return form


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, eps: float, *_: Any) -> Any:
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


def _first(count: int, function: Form) -> Form:
    """The other arguments say how the result is quantized."""
    return lambda *given: function(*given[:count])


_FORMS: dict[str, Form] = {
    **dict.fromkeys(("add", "add_scalar"), _first(2, torch.add)),
    **dict.fromkeys(("mul", "mul_scalar"), _first(2, torch.mul)),
    **{f"batch_norm{rank}": _batch_norm for rank in ("", "1d", "2d", "3d")},
    **{
        f"conv{k}{n}d": _convolution(f"conv{k}{n}d", n)
        for k in ("", "_transpose")
        for n in (1, 2, 3)
    },
    "linear": _linear,
    "matmul": _first(2, torch.matmul),
    "cat": _first(2, torch.cat),
    "softmax": _first(2, torch.softmax),
    "sigmoid": _first(1, torch.sigmoid),
    "hardswish": _first(1, F.hardswish),
    "leaky_relu": _first(2, F.leaky_relu),
    "elu": lambda x, _, __, *options: torch.ops.aten.elu(x, *options),
    "layer_norm": _first(5, F.layer_norm),
    "group_norm": _first(5, F.group_norm),
    "instance_norm": lambda x, weight, bias, eps, *_: F.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    "relu6": _first(1, F.relu6),
    **{f"max_pool{n}d": getattr(torch, f"max_pool{n}d") for n in (1, 2, 3)},
}

"""Fused attention. Its kernels keep scores in float32, and round each factor of a product."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall

_MASKS = ("attn_mask", "attn_bias")
_OF_TERMS, _OF_SUMS = 0.025, 0.02
"""Six roundings of bfloat16. Another mask moves a sum by the root of the chance of a drop."""


def compute(call: OpCall) -> tuple[Any, ...]:
    return _backward(call) if call.traits.is_backward else _forward(call)


def scores_of(call: OpCall) -> int:
    """How many scores a call of attention has; 0 for any other."""
    if call.traits.formula != "attention":
        return 0
    return int(call.arguments["query"].shape[:-1].numel() * call.arguments["key"].shape[-2])


def _forward(call: OpCall) -> tuple[Any, ...]:
    query, key, value = _operands(call)
    dtype = call.arguments["query"].dtype
    output = (_rounded(_weights(call, query, key), dtype) @ value).to(dtype)
    others = call.operator.function._schema.returns[1:]  # A length among them cannot be None.
    return output, *(None if str(each.type) == "Tensor" else 0 for each in others)


def _backward(call: OpCall) -> tuple[Any, ...]:
    given = call.arguments
    query, key, value = _operands(call)
    dtype = given["query"].dtype
    upstream = _wide(next(iter(given.values())))
    weights = _weights(call, query, key)
    if dtype is torch.float32:
        # It divides new exponentials by the forward pass's sums, so the rounding of a large score
        # does not cancel as it does in a softmax. The factor is 1 but for that rounding.
        weights = weights * ((query @ key.mT - query @ key.mT) * _scale(call)).nan_to_num().exp()
    of_rows = (upstream * _wide(given["out"])).sum(-1, keepdim=True)
    of_scores = weights * (upstream @ value.mT - of_rows)
    narrow, scale = _rounded(of_scores, dtype), _scale(call)
    gradients = [
        (narrow @ key * scale).to(dtype),
        _over_groups(narrow.mT @ query * scale, given["key"]).to(dtype),
        _over_groups(_rounded(weights, dtype).mT @ upstream, given["value"]).to(dtype),
    ]
    if "grad_input_mask" not in given:
        return tuple(gradients)
    bias = given["attn_bias"]
    is_wanted = bias is not None and given["grad_input_mask"][3]
    return *gradients, of_scores.sum_to_size(bias.shape).to(bias.dtype) if is_wanted else None


def _operands(call: OpCall) -> list[torch.Tensor]:
    query, *others = (_wide(call.arguments[name]) for name in ("query", "key", "value"))
    heads = query.shape[1]
    grouped = (
        e if e.shape[1] == heads else e.repeat_interleave(heads // e.shape[1], 1) for e in others
    )
    return [query, *grouped]


def _weights(call: OpCall, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    scores = query @ key.mT * _scale(call)
    for name in _MASKS:
        if (mask := call.arguments.get(name)) is not None:
            scores = (
                scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
            )
    if call.given("is_causal"):
        rows, columns = scores.shape[-2:]
        # CUDA's flash attention alone puts the diagonal through the lower right corner.
        is_low = call.name.removesuffix("_backward").endswith("flash_attention")
        # Before the CPU had an operator of its own, this one served both devices.
        is_low &= hasattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu")
        later = torch.ones(rows, columns, dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(later.triu(1 + (columns - rows if is_low else 0)), -math.inf)
    has_mask = any(call.arguments.get(name) is not None for name in _MASKS)
    if has_mask and not hasattr(torch.ops.aten, "_safe_softmax"):
        return scores.softmax(-1)  # Before torch 2.5, a row whose keys are all masked is NaN.
    is_masked = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_masked, 0.0)


def _scale(call: OpCall) -> float:
    scale = call.given("scale")
    return float(call.arguments["query"].shape[-1] ** -0.5 if scale is None else scale)


def _over_groups(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    is_grouped = gradient.shape[1] != like.shape[1]
    return gradient.unflatten(1, (like.shape[1], -1)).sum(2) if is_grouped else gradient


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def heads_with_another_mask(call: OpCall, gradients: Any) -> int:
    """After a backward pass with dropout, in how many heads it cannot have had the forward's mask.

    The output is linear in the values, whatever the mask. So the values times their gradient add up
    to the output times its own, in each head and for each feature.
    """
    given, count = call.arguments, 0
    upstream, underflow = next(iter(given.values())), torch.finfo(given["value"].dtype).tiny
    for value, gradient, out, of_out in zip(given["value"], gradients[2], given["out"], upstream):
        sides = [
            (one.double() * other).reshape(len(value), -1, one.shape[-1])
            for one, other in ((value, gradient), (out, of_out))
        ]
        sums = [each.sum(1) for each in sides]
        terms = sum(
            each.flatten(1).norm(dim=1) for each in (*sides, value.double() * underflow / _OF_TERMS)
        )
        allowed = _OF_TERMS * terms + _OF_SUMS * sums[1].norm(dim=1)
        count += int(((sums[0] - sums[1]).norm(dim=1) > allowed).sum())
    return count

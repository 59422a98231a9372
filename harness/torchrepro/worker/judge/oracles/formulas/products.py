"""Matrix products of 8-bit numbers, with their scales."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.oracles.formulas import groups

_BLOCK = 128
_WHOLE_OR_ROWS = {0, 1}


def compute(call: OpCall) -> Any:
    given = call.arguments
    left, right = given["self"], given["mat2"]
    if "scales" in given:  # Only the weight has 8 bits. Some kernels round it once it is scaled.
        return left @ (right.to(left.dtype) * given["scales"].to(left.dtype)[:, None]).mT
    if not left.is_floating_point():
        exact = left.double() @ right.double()
        return (exact + exact.sign() / 2).int()  # A whole number would lie at the cast's jump.
    wide = torch.float64 if left.dtype == torch.float64 else torch.float32
    scales = [given[name] for name in ("scale_a", "scale_b")]
    if isinstance(scales[0], (list, tuple)):  # This form lays the scales of blocks out otherwise.
        if not {*given["recipe_a"], *given["recipe_b"]} <= _WHOLE_OR_ROWS:
            raise NotImplementedError("its scales are of blocks")
        scales = [each[0] for each in scales]
    # Tensor cores keep only about 14 bits of a sum of float8 products.
    narrow = torch.bfloat16 if left.is_cuda and wide != torch.float64 else wide
    if "offs" in call.operator.parameters:
        return _grouped(call, left.to(wide), right.to(wide), narrow)
    left, right = (
        left.to(wide) * _spread(scales[0], left),
        right.to(wide) * _spread(scales[1], right),
    )
    product = (left.to(narrow) @ right.to(narrow)).to(wide)
    if given.get("bias") is not None:
        product = product + given["bias"].to(wide)
    return product.to(given.get("out_dtype") or given["self"].dtype)


def _grouped(call: OpCall, left: torch.Tensor, right: torch.Tensor, narrow: torch.dtype) -> Any:
    """Each group has a scale for each row of one factor, and for each column of the other."""
    rows, columns = call.arguments["scale_a"], call.arguments["scale_b"]
    if rows.element_size() == 1:
        raise NotImplementedError("its scales are swizzled")
    scales: Any = 1.0
    if left.dim() == right.dim() == 2:  # The groups cut the axis that is summed.
        scales = rows.view(-1, len(left), 1) * columns.view(-1, 1, right.shape[1])
    else:
        left, right = left * rows.unsqueeze(-1), right * columns.unsqueeze(-2)
    plain = call.changed({"self": left.to(narrow), "mat2": right.to(narrow), "out_dtype": None})
    return (groups.compute(plain) * scales).to(call.given("out_dtype") or narrow)


def _spread(scale: torch.Tensor, over: torch.Tensor) -> torch.Tensor:
    """One for the tensor, one for each row or column, or one for each block of them."""
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.dim() != 2 or scale.element_size() == 1:
        raise NotImplementedError("its scales are swizzled")
    for axis, size in enumerate(over.shape):
        if scale.shape[axis] not in (1, size):
            if scale.shape[axis] != -(-size // _BLOCK):
                raise NotImplementedError("its scales are padded")
            scale = scale.repeat_interleave(_BLOCK, axis).narrow(axis, 0, size)
    return scale

"""A grouped matrix product, one group at a time. `offs` cuts each factor that has two axes."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall


def compute(call: OpCall) -> Any:
    left, right, offsets = call.arguments["self"], call.arguments["mat2"], call.given("offs")
    if dtype := call.given("out_dtype"):
        wide = torch.promote_types(dtype, left.dtype)
        left, right = left.to(wide), right.to(wide)
    if offsets is None:
        return left @ right
    ends = offsets.tolist()
    groups = list(map(slice, [0, *ends], ends))
    if left.dim() == right.dim():
        return torch.stack([left[:, each] @ right[each] for each in groups])
    if left.dim() == 2:
        rest = left.new_zeros(len(left) - ends[-1], right.shape[-1])
        return torch.cat([*(left[each] @ own for each, own in zip(groups, right)), rest])
    rest = left.new_zeros(left.shape[1], right.shape[-1] - ends[-1])
    return torch.cat([*(own @ right[:, each] for each, own in zip(groups, left)), rest], 1)

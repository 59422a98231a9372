"""cuDNN's batch norm, by torch's own."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall


def compute(call: OpCall) -> Any:
    if not call.traits.is_backward:
        return *torch.ops.aten.native_batch_norm(*call.arguments.values()), None
    names = "grad_output input weight running_mean running_var save_mean save_var"
    tensors = (call.arguments[name] for name in names.split())
    return torch.ops.aten.native_batch_norm_backward(
        *tensors, True, call.arguments["epsilon"], [True] * 3
    )

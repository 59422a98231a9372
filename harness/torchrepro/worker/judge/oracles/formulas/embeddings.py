"""A bag's gradient scaled by frequency, where the CPU's kernel long took another row's count."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall


def compute(call: OpCall) -> Any:
    unscaled = call.changed({"scale_grad_by_freq": False}).run()
    counts = torch.bincount(call.arguments["indices"], minlength=len(unscaled))
    return unscaled / counts.clamp(min=1).unsqueeze(1)

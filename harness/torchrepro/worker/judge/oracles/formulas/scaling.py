"""The two kernels of `GradScaler`, which take only float32 scales."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.judge.calls.op_call import OpCall


def compute(call: OpCall) -> Any:
    return _unscale(call) if "inv_scale" in call.arguments else _update(call)


def _unscale(call: OpCall) -> None:
    given = call.arguments
    for each in given["self"]:
        if not each.isfinite().all():
            given["found_inf"].fill_(1)
        each.mul_(given["inv_scale"].reshape(()))


def _update(call: OpCall) -> Any:
    given = call.arguments
    scale, good_steps = given["self"], given["growth_tracker"]
    if given["found_inf"].item():
        good_steps.zero_()
        return scale.mul_(given["scale_backoff_factor"])
    if good_steps.add_(1).item() != given["growth_interval"]:
        return scale
    good_steps.zero_()
    grown = scale * given["scale_growth_factor"]
    return scale.copy_(grown) if grown.item() <= torch.finfo(torch.float32).max else scale

from __future__ import annotations

import copy

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/84053",
    family="optim",
    symptom="y off by",
    differs="The buffers are the running statistics of a BatchNorm1d.",
    workaround="Pass use_buffers=True, or copy the buffers across after each update.",
    variants={"reported": {}, "use_buffers": {"use_buffers": True}},
)
def averaged_model_stale_buffers(make: Make, *, use_buffers: bool = False) -> Step:
    """AveragedModel is updated once, from a model whose buffers have changed in training."""
    untrained, x = make.module(torch.nn.BatchNorm1d(4)), make.randn(16, 4) + 3

    def step() -> dict[str, torch.Tensor]:
        model = copy.deepcopy(untrained)
        averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers)
        model(x)
        averaged.update_parameters(model)
        return {"y": (model if make.is_reference else averaged).eval()(x)}

    return step

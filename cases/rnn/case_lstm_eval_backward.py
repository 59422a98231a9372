from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/5878",
    family="rnn",
    kind="limit",
    symptom="can only be called in training mode",
    differs="The values are random.",
    workaround="Keep the LSTM in training mode with no dropout, or turn cuDNN off.",
    reaches={"cuda-cudnn": "cudnn_rnn"},
    variants={"reported": {}, "training": {"training": True}},
)
def lstm_eval_backward(make: Make, *, steps: int = 4, training: bool = False) -> Step:
    """Backward through an LSTM whose forward ran in eval mode."""
    lstm = make.module(nn.LSTM(1, 1)).train(training)
    x = make.randn(steps, 2, 1, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y, _ = lstm(x)
        return {"y": y, **make.grads(y, {"x": x})}

    return step

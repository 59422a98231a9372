from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/133751",
    family="rnn",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    differs="The weights are frozen, so that no graph of 65,536 steps is kept.",
    workaround=(
        "Feed the sequence in pieces and carry the state over, or turn cuDNN off for the call."
    ),
    devices="cuda",
    heavy=True,  # Without cuDNN, each time step is several calls.
    memory=3,
    reaches={"cuda-cudnn": "cudnn_rnn"},
    variants={"reported": {}, "steps_65535": {"steps": 65_535}},
)
def lstm_long_sequence(
    make: Make, *, steps: int = 65_536, batch: int = 2, features: int = 4
) -> Step:
    """An LSTM over 65,536 time steps."""
    lstm = make.module(nn.LSTM(features, features)).requires_grad_(False)
    x = make.randn(steps, batch, features)

    def step() -> dict[str, torch.Tensor]:
        y, _ = lstm(x)
        return {"y": y}

    return step

from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/619",
    family="rnn",
    symptom="off by",
    differs="The gradients are checked, where the report watches a loss that does not fall.",
    workaround="Make the final state contiguous before it is reshaped.",
    reaches={"cuda-cudnn": "cudnn_rnn"},
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def lstm_strided_state_gradient(
    make: Make, *, batch: int = 64, size: int = 100, contiguous: bool = False
) -> Step:
    """A bidirectional LSTM whose final state gets a non-contiguous gradient."""
    lstm, x = make.module(nn.LSTM(size, size, bidirectional=True)), make.randn(5, batch, size)
    upstream = make.randn(batch, 2, size).transpose(0, 1)
    if contiguous:
        upstream = upstream.contiguous()

    def step() -> dict[str, torch.Tensor]:
        _, (last, _) = lstm(x)
        return {"last": last, **make.grads(last, lstm, upstream)}

    return step

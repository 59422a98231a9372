from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/harvardnlp/namedtensor/pull/58",
    family="rnn",
    symptom="hx is not contiguous",
    differs="Plain tensors stand for the library's named ones.",
    workaround="Make the state contiguous.",
    reaches={"cuda-cudnn": "cudnn_rnn"},
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def rnn_transposed_state(make: Make, *, batch: int = 3, contiguous: bool = False) -> Step:
    """A two-layer RNN whose initial state is a transposed (batch, layers, hidden) tensor."""
    rnn, x = make.module(nn.RNN(50, 20, num_layers=2)), make.randn(7, batch, 50)
    state = make.randn(batch, 2, 20).transpose(0, 1)

    def step() -> dict[str, torch.Tensor]:
        y, last = rnn(x, state.contiguous() if contiguous else state)
        return {"y": y, "last": last}

    return step

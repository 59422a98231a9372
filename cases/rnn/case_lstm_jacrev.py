from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/110422",
    family="rnn",
    symptom="Cannot access data pointer",
    differs="The batch and the length are adapted.",
    workaround="Turn cuDNN off for the call.",
    min_torch="2.0",
    variants={"reported": {}, "plain_backward": {"jacrev": False}},
)
def lstm_jacrev(make: Make, *, steps: int = 3, hidden: int = 32, jacrev: bool = True) -> Step:
    """torch.func.jacrev over an LSTM's parameters, through functional_call."""
    lstm, x = make.module(nn.LSTM(2, hidden, batch_first=True)), make.randn(2, steps, 2)

    def last_outputs(parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.func.functional_call(lstm, parameters, (x,))[0][:, -1, :2]

    def step() -> dict[str, torch.Tensor]:
        parameters: dict[str, torch.Tensor] = dict(lstm.named_parameters())
        if not jacrev:
            return make.grads(last_outputs(parameters), lstm)
        return torch.func.jacrev(last_outputs)(parameters)

    return step

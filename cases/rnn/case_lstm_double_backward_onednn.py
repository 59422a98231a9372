from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/100627",
    family="rnn",
    symptom="derivative for",
    differs="The shapes are adapted.",
    workaround="Turn oneDNN off for the call.",
    devices="cpu",
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def lstm_double_backward_onednn(make: Make, *, steps: int = 4, second_order: bool = True) -> Step:
    """A gradient penalty through a float32 LSTM on a CPU."""
    lstm, x = make.module(nn.LSTM(3, 5)), make.randn(steps, 2, 3, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        slope = make.grads(lstm(x)[0], {"x": x}, create_graph=second_order)["grad_x"]
        if not second_order:
            return {"slope": slope}
        return make.grads(slope.square().sum(), lstm)

    return step

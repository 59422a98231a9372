from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/25315",
    family="rnn",
    kind="limit",
    symptom="_cudnn_rnn_backward",
    differs="The upstream gradients are random.",
    workaround="Turn cuDNN off for the forward call.",
    reaches={"cuda-cudnn": "cudnn_rnn"},
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def rnn_double_backward(make: Make, *, features: int = 4, second_order: bool = True) -> Step:
    """A second derivative of an RNN by its input."""
    rnn = make.module(nn.RNN(features, features))
    x = make.randn(1, 3, features, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        slope = make.grads(rnn(x)[0], {"x": x}, create_graph=second_order)["grad_x"]
        if not second_order:
            return {"slope": slope}
        return {"slope": slope, **make.grads(slope, {"x": x})}

    return step

from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/174355",
    family="rnn",
    symptom="forward AD with _thnn_fused_gru_cell",
    differs="The state is fixed, and the cell's output is checked.",
    workaround="Write the cell out with linear layers.",
    min_torch="2.0",
    variants={"reported": {}, "reverse_mode": {"forward_mode": False}},
)
def gru_cell_forward_ad(make: Make, *, size: int = 10, forward_mode: bool = True) -> Step:
    """Forward-mode differentiation, with torch.func.jvp, through a GRUCell."""
    cell = make.module(nn.GRUCell(size, size))
    x, direction, state = (make.randn(4, size) for _ in range(3))

    def step() -> dict[str, torch.Tensor]:
        if not forward_mode:
            y = cell(x.requires_grad_(), state)
            return {"y": y, **make.grads(y, {"x": x}, direction)}
        y, slope, *_ = torch.func.jvp(lambda each: cell(each, state), (x,), (direction,))
        return {"y": y, "slope": slope}

    return step

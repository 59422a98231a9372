from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193061",
    family="compiler",
    compiled=True,
    symptom=("grad_table off by", "grad_table has NaN", "grad_table has the wrong Inf"),
    differs="The sizes are near the least at which Inductor fuses row sums with column sums.",
    workaround="Set TORCHINDUCTOR_MIX_ORDER_REDUCTION=0, or take the slices with unbind.",
    devices="cuda",
    memory=4,
    min_torch="2.0",
    variants={"reported": {}, "short": {"tokens": 1024}},
)
def compile_modulated_layer_norms(make: Make, *, tokens: int = 8192, width: int = 1024) -> Step:
    """Compiled backward of two layer norms whose scales and shifts are chunks of one table."""
    x = make.randn(1, tokens, width)
    table = (make.randn(1, 4, width) / 8).requires_grad_()

    def block(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        shift, scale, next_shift, next_scale = table.chunk(4, dim=1)
        hidden = F.layer_norm(x, (width,)) * (1 + scale) + shift
        return F.layer_norm(hidden, (width,)) * (1 + next_scale) + next_shift

    run = make.compile(block)

    def step() -> dict[str, torch.Tensor]:
        return make.grads(run(x, table), {"table": table})

    return step

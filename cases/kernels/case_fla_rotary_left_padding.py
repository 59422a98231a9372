from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/967",
    family="kernels",
    symptom=("y has", "y off by"),
    differs="The rows of the padding are held to zero, which the fix writes there.",
    workaround="Overwrite the padding's rows with masked_fill.",
    variants={"reported": {}, "no_padding": {"padding": 0}},
    devices="cuda",
    needs=("fla", "triton"),
)
def fla_rotary_left_padding(make: Make, *, padding: int = 8) -> Step:
    """fla's rotary embedding of a left-padded sequence, whose offset is negative."""
    from fla.modules.rotary import rotary_embedding

    x, angles = make.randn(1, 32, 2, 64), make.randn(32, 32)
    cos, sin, offsets = angles.cos(), angles.sin(), make.tensor([-padding])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            a, b = x[:, padding:].chunk(2, -1)
            c, s = cos[: 32 - padding, None], sin[: 32 - padding, None]
            y = torch.cat([a * c - b * s, a * s + b * c], -1)
            return {"y": F.pad(y, (0, 0, 0, 0, padding, 0))}
        return {"y": rotary_embedding(x, cos, sin, seqlen_offsets=offsets)}

    return step

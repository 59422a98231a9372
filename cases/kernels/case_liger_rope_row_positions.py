from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/pull/477",
    family="kernels",
    symptom="q off by",
    differs="The angles are random, and only the forward pass is checked.",
    workaround="Rotate each sequence of the batch by itself.",
    variants={"reported": {}, "one_sequence": {"batch": 1}},
    needs=("liger_kernel", "triton"),
)
def liger_rope_row_positions(make: Make, *, batch: int = 2) -> Step:
    """Liger's rotary embedding of a batch whose sequences have positions of their own."""
    from liger_kernel.ops.rope import LigerRopeFunction

    q, k = make.randn(batch, 2, 8, 16), make.randn(batch, 2, 8, 16)
    angles = make.randn(batch, 8, 8).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"q": rotated(q), "k": rotated(k)}
        return dict(zip("qk", LigerRopeFunction.apply(q.clone(), k.clone(), cos, sin)))

    return step

from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="norm",
    symptom="weight off by",
    workaround="Write it out: v * (g / v.norm(dim=1, keepdim=True)).",
    variants={"reported": {}, "written_out": {"is_fused": False}},
)
def weight_norm_float64_root(make: Make, *, is_fused: bool = True) -> Step:
    """Weight normalisation in float64, whose CUDA kernel keeps only float32's digits."""
    v, g = make.randn(8, 16, dtype=torch.float64), make.randn(8, 1, dtype=torch.float64)

    def step() -> dict[str, torch.Tensor]:
        if is_fused:
            return {"weight": torch._weight_norm(v, g, 0)}
        return {"weight": v * (g / v.norm(dim=1, keepdim=True))}

    return step

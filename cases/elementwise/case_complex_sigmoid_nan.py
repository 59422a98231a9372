from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/135777",
    family="elementwise",
    symptom="y has NaN",
    differs="Every second number is an ordinary one.",
    workaround="Clamp the real part at -40 first.",
    variants={"reported": {}, "minus_10": {"lowest": -10.0}},
)
def complex_sigmoid_nan(make: Make, *, pairs: int = 16, lowest: float = -9000.0) -> Step:
    """Sigmoid of a full vector of complex numbers, some with a real part far below zero."""
    real = make.tensor([lowest, 0.5] * pairs)
    imaginary = torch.zeros_like(real)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": torch.stack([real.sigmoid(), imaginary], 1)}
        return {"y": torch.view_as_real(torch.complex(real, imaginary).sigmoid())}

    return step

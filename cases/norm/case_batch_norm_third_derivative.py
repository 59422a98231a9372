from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def written_out(x: torch.Tensor) -> torch.Tensor:
    centred = x - x.mean(0)
    return centred / (centred.square().mean(0) + 1e-5).sqrt()


def fused(x: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, None, None, training=True)


@case(
    source="https://github.com/pytorch/pytorch/issues/186256",
    family="norm",
    symptom="derivative off by",
    differs="A clear refusal passes, as it is no longer silent.",
    workaround="Write the norm out with mean and var.",
    variants={"reported": {}, "second": {"order": 2}},
)
def batch_norm_third_derivative(make: Make, *, rows: int = 6, order: int = 3) -> Step:
    """The third derivative of batch_norm in training mode, in float64."""
    x = make.randn(rows, 3, dtype=torch.float64, requires_grad=True)

    def derivative(norm: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        y = norm(x).sin()
        for _ in range(order):
            y = make.grads(y, {"x": x}, create_graph=True)["grad_x"]
        return y

    def step() -> dict[str, torch.Tensor]:
        try:
            return {"derivative": derivative(written_out if make.is_reference else fused)}
        except RuntimeError as refusal:
            if "3rd+ order" not in str(refusal):
                raise
            make.note("torch refuses a third derivative, so the norm was written out")
            return {"derivative": derivative(written_out)}

    return step

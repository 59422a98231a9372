from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, case


def finite_differences(make: Make, *, frames: int, normalise: bool) -> Step:
    log_probs = make.randn(frames, 1, 3, dtype=torch.float64).log_softmax(2)
    nudges = 1e-5 * torch.eye(frames * 3, dtype=torch.float64).view(-1, frames, 1, 3)
    slopes = [
        (loss(log_probs + each, normalise) - loss(log_probs - each, normalise)) / 2e-5
        for each in nudges
    ]
    return lambda: {"grad_log_probs": torch.stack(slopes).view_as(log_probs)}


def loss(log_probs: torch.Tensor, normalise: bool) -> torch.Tensor:
    if normalise:
        log_probs = log_probs.log_softmax(2)
    target = torch.tensor([[1, 2]], device=log_probs.device)
    return F.ctc_loss(log_probs, target, [len(log_probs)], [2], reduction="sum")  # type: ignore[arg-type]


@case(
    source="https://github.com/pytorch/pytorch/issues/82545",
    family="ctc",
    symptom="grad_log_probs off by",
    differs="The shapes are adapted.",
    workaround="Differentiate through a log_softmax, for whose input the gradient is right.",
    reference=finite_differences,
    tolerance={"grad_log_probs": Tolerance(1e-6, "the reference is a finite difference")},
    variants={"reported": {}, "through_log_softmax": {"normalise": True}},
)
def ctc_log_prob_gradient(make: Make, *, frames: int = 5, normalise: bool = False) -> Step:
    """The gradient of ctc_loss by the log-probabilities themselves."""
    log_probs = make.randn(frames, 1, 3, dtype=torch.float64).log_softmax(2).requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        return {"grad_log_probs": torch.autograd.grad(loss(log_probs, normalise), log_probs)[0]}

    return step

from __future__ import annotations

import torch

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196705",
    family="reduction",
    symptom="tangent off by",
    differs="There is one row of logits, and the whole tangent is compared.",
    workaround="Use reverse mode.",
    min_torch="2.1",
    tolerance={"tangent": Tolerance(1e-11, "torch's formula adds 1e-13 to its denominator")},
    variants={"reported": {}, "close_logits": {"gap": 1.0}},
)
def logcumsumexp_jvp(make: Make, *, gap: float = 800.0) -> Step:
    """The forward-mode derivative of logcumsumexp, where an early logit is far below a later."""
    logits = make.tensor([-gap / 2, gap / 2, -gap], torch.float64)
    direction = make.randn(3, dtype=torch.float64)

    def running_total(x: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return torch.stack([x[: last + 1].logsumexp(0) for last in range(len(x))])
        return x.logcumsumexp(0)

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("y", "tangent"), torch.func.jvp(running_total, (logits,), (direction,))))

    return step

from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/187411",
    family="linalg",
    symptom="solution off by",
    differs="The solution is compared as well as the rank.",
    workaround="Pass driver='gelsd'.",
    devices="cpu",
    variants={"reported": {}, "gelsd": {"driver": "gelsd"}},
)
def lstsq_stale_pivots(make: Make, *, driver: str = "gelsy") -> Step:
    """lstsq with the CPU's default driver, on a singular matrix that follows a regular one."""
    matrices = make.tensor(torch.stack([torch.eye(3), torch.ones(2).diag(1)]), torch.float64)
    targets = make.randn(2, 3, 1, dtype=torch.float64)

    def step() -> dict[str, torch.Tensor]:
        chosen = "gelss" if make.is_reference else driver
        found = torch.linalg.lstsq(matrices, targets, driver=chosen)
        return {"solution": found.solution, "rank": found.rank}

    return step

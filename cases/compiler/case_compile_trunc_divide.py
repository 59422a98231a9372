from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/184408",
    family="compiler",
    compiled=True,
    symptom="quotient off by",
    differs="The report's two sets of values are divided in one call.",
    workaround="Divide in float64.",
    min_torch="2.0",
    variants={"reported": {}, "float64": {"dtype": torch.float64}},
)
def compile_trunc_divide(make: Make, *, dtype: torch.dtype = torch.float32) -> Step:
    """Compiled truncating division whose quotient is a whole number, or just under one."""
    a = make.tensor([148.0, 1073.0, 2112.0, 14.999999, 26.999999, 13.999999], dtype)
    b = make.tensor([37.0, 37.0, 33.0, 3.0, 3.0, 7.0], dtype)
    run = make.compile(lambda a, b: a.div(b, rounding_mode="trunc"))

    def step() -> dict[str, torch.Tensor]:
        return {"quotient": run(a, b)}

    return step

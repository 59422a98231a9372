from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/106789",
    family="reduction",
    symptom="hessian off by",
    differs="The whole Hessian is compared.",
    workaround="Multiply the factors one by one.",
    variants={"reported": {}, "one_zero": {"third": 5.0}},
)
def prod_two_zeros_hessian(make: Make, *, third: float = 0.0) -> Step:
    """The second derivative of prod, where two of the factors are zero."""
    x = make.tensor([2.0, 3.0, third, 0.0])

    def product(x: torch.Tensor) -> torch.Tensor:
        return x[0] * x[1] * x[2] * x[3] if make.is_reference else x.prod()

    def step() -> dict[str, torch.Tensor]:
        return {"hessian": torch.autograd.functional.hessian(product, x)}

    return step

from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/194345",
    family="compiler",
    compiled=True,
    symptom="remainder off by",
    differs="Only the first pair is tried, whose numbers are not subnormal.",
    workaround="Take the remainder outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "small_quotient": {"dividend": 10.0, "divisor": 3.0}},
)
def compile_remainder_huge_quotient(
    make: Make, *, dividend: float = 1e10, divisor: float = 1e-20
) -> Step:
    """A compiled float32 remainder of one pair of numbers whose quotient is 1e30."""
    a, b = make.tensor([dividend]), make.tensor([divisor])
    run = make.compile(lambda a, b: a % b)

    def step() -> dict[str, torch.Tensor]:
        return {"remainder": run(a, b)}

    return step

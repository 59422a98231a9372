from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/195214",
    family="compiler",
    symptom="a row has no maximum",
    differs="The maxima are only counted. The report divides a gradient by that count.",
    workaround="Divide outside the compiled function.",
    variants={"reported": {}, "exact_quotient": {"divisor": 8.0}},
    reference=None,
    min_torch="2.1",
    compiled=True,
)
def compile_bf16_tie_count(make: Make, *, divisor: float = 48**0.5) -> Step:
    """Compiled code tests a bfloat16 quotient for equality with its maximum, which eager stored."""
    scores = make.randn(32, 64, dtype=torch.bfloat16)
    peaks = (scores / divisor).amax(-1, keepdim=True)
    count = make.compile(lambda scores, peaks: (scores / divisor == peaks).sum(-1))

    def step() -> dict[str, torch.Tensor]:
        counts = count(scores, peaks)
        assert counts.all(), "a row has no maximum"
        return {"counts": counts}

    return step

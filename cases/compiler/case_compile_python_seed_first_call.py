from __future__ import annotations

import random

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197101",
    family="compiler",
    symptom="y off by",
    differs="Only an integer is drawn, since a float meets the fault of issue 198187.",
    workaround="Call random.seed outside the compiled function.",
    variants={"reported": {}, "seeded_outside": {"inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_python_seed_first_call(make: Make, *, inside: bool = True) -> Step:
    """random.seed and then a draw, in the first call of a compiled function."""
    x = make.randn(8)

    def jitter(x: torch.Tensor) -> torch.Tensor:
        if inside:
            random.seed(0)
        return x + random.randint(1, 100)

    run = make.compile(jitter)

    def step() -> dict[str, torch.Tensor]:
        random.seed(1 if inside else 0)
        return {"y": run(x)}

    return step

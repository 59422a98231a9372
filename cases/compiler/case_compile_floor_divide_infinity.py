from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


def in_python(make: Make, *, size: float = math.inf) -> Step:
    return lambda: {
        "by_one": make.tensor([size // 1, -size // 1], torch.float64),
        "of_one": make.tensor([1 // size, 1 // -size], torch.float64),
    }


@case(
    source="https://github.com/pytorch/pytorch/issues/188048",
    family="compiler",
    compiled=True,
    symptom=("by_one lacks NaN", "of_one off by"),
    differs="The NaN input, which was right, is left out.",
    workaround="Divide outside the compiled function.",
    reference=in_python,
    min_torch="2.0",
    variants={"reported": {}, "finite": {"size": 2.5}},
)
def compile_floor_divide_infinity(make: Make, *, size: float = math.inf) -> Step:
    """Compiled floor division of an infinity, which is NaN, and by one, which is 0 or -1."""
    values = make.tensor([size, -size], torch.float64)
    ones = make.tensor([1.0, 1.0], torch.float64)
    run = make.compile(lambda a, b: a.div(b, rounding_mode="floor"))

    def step() -> dict[str, torch.Tensor]:
        return {"by_one": run(values, ones), "of_one": run(ones, values)}

    return step

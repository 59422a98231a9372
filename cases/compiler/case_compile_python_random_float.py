from __future__ import annotations

import random

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198187",
    family="compiler",
    symptom="y off by",
    differs="The input is random, and the generator is seeded again for each call.",
    workaround="Draw the number outside the compiled function, and pass it in.",
    variants={"reported": {}, "drawn_outside": {"inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_python_random_float(make: Make, *, inside: bool = True) -> Step:
    """A float from random.Random in compiled code, whose float64 bits are read as float32."""
    x = make.randn(4)
    generator = random.Random()

    def scale(x: torch.Tensor, factor: float | None) -> torch.Tensor:
        return x * (generator.random() if factor is None else factor)

    run = make.compile(scale)

    def step() -> dict[str, torch.Tensor]:
        generator.seed(0)
        return {"y": run(x, None if inside else generator.random())}

    return step

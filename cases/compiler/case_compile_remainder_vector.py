from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198057",
    family="compiler",
    compiled=True,
    symptom=("of_small has NaN", "of_large off by"),
    differs="There are 32 values of each kind, which fill a vector of any width.",
    workaround="Use torch.fmod, and correct its sign yourself.",
    devices="cpu",
    min_torch="2.0",
    variants={"reported": {}, "ordinary": {"divisor": 4.0, "exponent": 0}},
)
def compile_remainder_vector(
    make: Make, *, length: int = 32, divisor: float = math.inf, exponent: int = 40
) -> Step:
    """A compiled remainder over a full CPU vector, with an infinite divisor or a huge quotient."""
    small = make.rand(length) + 1
    large = make.tensor([2.0 ** (exponent + i % 16) for i in range(length)])
    divisors, sevens = make.tensor([divisor] * length), make.tensor([7.0] * length)
    run = make.compile(lambda a, b: a % b)

    def step() -> dict[str, torch.Tensor]:
        return {"of_small": run(small, divisors), "of_large": run(large, sevens)}

    return step

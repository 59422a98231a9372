from __future__ import annotations

import random

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196437",
    family="compiler",
    symptom="y off by",
    differs="The generator has another seed, and the four results are joined.",
    workaround="Compile with dynamic=False.",
    variants={"reported": {}, "static": {"dynamic": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_dynamic_stale_random(make: Make, *, dynamic: bool = True) -> Step:
    """A random.Random object is drawn from in a graph that a second shape reuses."""
    inputs = [make.randn(*shape) for shape in [(1,), (1, 5), (2, 2), (2, 3)]]
    generator = random.Random()
    run = make.compile(lambda x: x + generator.randint(1, 100), dynamic=dynamic)

    def step() -> dict[str, torch.Tensor]:
        generator.seed(1)
        return {"y": torch.cat([run(x).flatten() for x in inputs])}

    return step

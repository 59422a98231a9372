from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/139789",
    family="compiler",
    symptom="second off by",
    differs="The values are random, and the backend is Inductor.",
    workaround="Make the first call with overlapping inputs, or pass a clone of one.",
    variants={"reported": {}, "overlap_at_once": {"apart_first": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_inputs_overlap_later(make: Make, *, apart_first: bool = True) -> Step:
    """A function that updates an input sees separate tensors first, then two that overlap."""
    start = make.randn(8)

    def double_and_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        a.mul_(2)
        return a + b

    run = make.compile(double_and_add)

    def step() -> dict[str, torch.Tensor]:
        first = {"first": run(start[:4].clone(), start[4:].clone())} if apart_first else {}
        shared = start.clone()
        return {**first, "second": run(shared[:4], shared[2:6]), "shared": shared}

    return step

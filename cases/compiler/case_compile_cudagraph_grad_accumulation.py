from __future__ import annotations

from typing import Any

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/169545",
    family="compiler",
    compiled=True,
    symptom="accessing tensor output of CUDAGraphs",
    differs="A refusal that names the gradient passes, as it says what to do.",
    workaround="Give each parameter a zeroed .grad before the first compiled backward.",
    devices="cuda",
    min_torch="2.2",
    variants={"reported": {}, "zeroed_grads": {"zeroed": True}},
)
def compile_cudagraph_grad_accumulation(make: Make, *, zeroed: bool = False) -> Step:
    """Gradients add up over five batches of a layer compiled with mode="reduce-overhead"."""
    layer = make.module(nn.Linear(10, 1))
    batches = [make.randn(10) for _ in range(5)]
    run = make.compile(layer, mode="reduce-overhead")

    def accumulate(from_zeros: bool) -> dict[str, torch.Tensor]:
        parameters: dict[str, Any] = dict(layer.named_parameters())
        for each in parameters.values():
            each.grad = torch.zeros_like(each) if from_zeros else None
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            run(batch).sum().backward()
        return {f"grad_{name}": each.grad.clone() for name, each in parameters.items()}

    def step() -> dict[str, torch.Tensor]:
        try:
            return accumulate(zeroed)
        except RuntimeError as refusal:
            if zeroed or "accessing gradient tensor output" not in str(refusal):
                raise
            make.note("torch refuses gradients that the graph allocated, so they began as zeros")
            return accumulate(from_zeros=True)

    return step

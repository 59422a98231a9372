from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/117758",
    family="compiler",
    kind="limit",
    symptom="hooked off by",
    differs="The hook doubles a linear layer's output.",
    workaround=(
        "Register hooks before the first call, or set skip_nnmodule_hook_guards=False in "
        "Dynamo's config."
    ),
    variants={"reported": {}, "hooked_first": {"called_before": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_late_forward_hook(make: Make, *, called_before: bool = True) -> Step:
    """A forward hook that is registered after a compiled model's first call."""
    layer = make.module(nn.Linear(4, 4))
    x = make.randn(2, 4)
    run = make.compile(nn.Sequential(layer, nn.Tanh()))

    @torch.no_grad()
    def step() -> dict[str, torch.Tensor]:
        plain = {"plain": run(x)} if called_before else {}
        with layer.register_forward_hook(lambda module, inputs, output: output * 2):
            return {**plain, "hooked": run(x)}

    return step

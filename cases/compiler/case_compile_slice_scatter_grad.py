from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/183898",
    family="compiler",
    compiled=True,
    symptom="grad_base off by",
    differs="The values are random.",
    workaround="Take the sum outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "not_summed": {"sums": False}},
)
def compile_slice_scatter_grad(make: Make, *, sums: bool = True) -> Step:
    """The compiled gradient of a summed slice_scatter, which is 0 where the base is replaced."""
    base, patch = make.randn(6, requires_grad=True), make.randn(3, requires_grad=True)

    def replace(base: torch.Tensor, patch: torch.Tensor) -> torch.Tensor:
        patched = base.slice_scatter(patch, start=1, end=4)
        return patched.sum() if sums else patched

    run = make.compile(replace)

    def step() -> dict[str, torch.Tensor]:
        y = run(base, patch)
        return {"y": y, **make.grads(y, {"base": base, "patch": patch})}

    return step

from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196467",
    family="compiler",
    symptom="y has the wrong shape",
    differs="The new tensor is filled, so that its values can be checked.",
    workaround="Use torch.empty(size).",
    variants={"reported": {}, "empty": {"legacy": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_legacy_tensor_of_size(make: Make, *, legacy: bool = True) -> Step:
    """torch.Tensor(x.size()) in compiled code, which takes the size for the values."""
    x = make.randn(3, 4)

    def means_like(x: torch.Tensor) -> torch.Tensor:
        blank = torch.Tensor(x.size()) if legacy else torch.empty(x.size())
        return blank.fill_(1).to(x) * x.mean()

    run = make.compile(means_like)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(x)}

    return step

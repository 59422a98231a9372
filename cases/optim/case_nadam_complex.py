from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/110606",
    family="optim",
    symptom="weight off by",
    differs="Only NAdam is tried. The report names the missing support, and has no example.",
    workaround="Optimize torch.view_as_real of the parameter.",
    variants={"reported": {}, "as_real": {"is_complex": False}},
)
def nadam_complex(make: Make, *, is_complex: bool = True) -> Step:
    """NAdam on a complex parameter, which torch's optimizers treat as pairs of real numbers."""
    start, grad = make.randn(8, 2), make.randn(8, 2)
    view = torch.view_as_complex if is_complex and not make.is_reference else torch.detach

    def step() -> dict[str, torch.Tensor]:
        weight = start.clone()
        parameter = view(weight)
        parameter.grad = view(grad)
        torch.optim.NAdam([parameter], lr=0.1, foreach=False).step()
        return {"weight": weight}

    return step

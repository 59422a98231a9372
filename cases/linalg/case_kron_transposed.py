from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/54135",
    family="linalg",
    symptom="view size is not compatible",
    differs="The result's values are checked too.",
    workaround="Make both factors contiguous.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
)
def kron_transposed(make: Make, *, transposed: bool = True) -> Step:
    """kron of a contiguous matrix and a transposed one."""
    left, right = make.randn(4, 4), make.randn(4, 4).t()

    def step() -> dict[str, torch.Tensor]:
        is_odd = transposed and not make.is_reference
        return {"y": torch.kron(left, right if is_odd else right.contiguous())}

    return step

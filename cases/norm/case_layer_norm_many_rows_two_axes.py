from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/193016",
    family="norm",
    symptom=("returned an invalid gradient", "illegal memory access"),
    differs="The input is (70000, 2, 4), not (100000, 8, 16).",
    workaround="Flatten the normalised axes, and the weight and the bias with them.",
    devices="cuda",
    variants={"reported": Variant(faults_gpu=True), "rows_65536": {"rows": 65_536}},
)
def layer_norm_many_rows_two_axes(make: Make, *, rows: int = 70_000) -> Step:
    """The parameters' gradients of a LayerNorm over two axes, on more than 65,536 rows."""
    norm = make.module(nn.LayerNorm([2, 4]))
    x = make.randn(rows, 2, 4)

    def step() -> dict[str, torch.Tensor]:
        return make.grads(norm(x), norm)

    return step

from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/190139",
    family="loss",
    symptom=("illegal memory access", "grad_x off by"),
    differs="The labels are random, and the gradient of the last two samples is checked.",
    workaround="Split the batch, or flatten the input to (samples, classes).",
    devices="cuda",
    memory=10,
    variants={"reported": Variant(faults_gpu=True), "batch_65536": {"batch": 2**16}},
)
def nll_loss2d_backward_past_2g(
    make: Make, *, batch: int = 2**16 + 1, classes: int = 2**15
) -> Step:
    """Backward of a summed nll_loss on a 4-D float16 input of more than 2**31 elements."""
    last = make.randn(2, classes, 1, 1, dtype=torch.float16, requires_grad=True)
    x = last if make.is_reference else F.pad(last, (0, 0, 0, 0, 0, 0, batch - 2, 0))
    labels = make.randint(classes, (batch, 1, 1))[-len(x) :]

    def step() -> dict[str, torch.Tensor]:
        return make.grads(F.nll_loss(x, labels, reduction="sum"), {"x": last})

    return step

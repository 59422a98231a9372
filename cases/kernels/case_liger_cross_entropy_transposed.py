from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="kernels",
    symptom="grad_x off by",
    workaround="Make the logits contiguous.",
    variants={"reported": {}, "contiguous": {"is_contiguous": True}},
    needs=("liger_kernel", "triton"),
)
def liger_cross_entropy_transposed(make: Make, *, is_contiguous: bool = False) -> Step:
    """Backward of Liger's cross entropy, whose logits have their classes on the first axis."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    x, labels = make.randn(128, 16, requires_grad=True), make.randint(128, (16,))

    def step() -> dict[str, torch.Tensor]:
        logits = x.t().contiguous() if is_contiguous else (x * 1).t()
        if make.is_reference:
            loss = F.cross_entropy(logits, labels)
        else:
            loss = LigerCrossEntropyFunction.apply(logits, labels, None)[0]
        return {"loss": loss, **make.grads(loss, {"x": x})}

    return step

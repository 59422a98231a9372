from __future__ import annotations

import inspect

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/issues/272",
    family="kernels",
    symptom=("grad_x off by", "modified by an inplace operation"),
    differs="The logits come from a tanh, whose backward reads its own output.",
    workaround="Give the loss a clone of the logits.",
    variants={"reported": {}, "cloned": {"cloned": True}},
    needs=("liger_kernel", "triton"),
)
def liger_cross_entropy_after_tanh(make: Make, *, cloned: bool = False) -> Step:
    """Liger's cross entropy writes its gradient over logits that autograd has saved."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    if "weight" not in inspect.signature(LigerCrossEntropyFunction.forward).parameters:
        make.skip("needs liger-kernel 0.5.3 or newer")
    x, labels = make.randn(16, 128, requires_grad=True), make.randint(128, (16,))

    def step() -> dict[str, torch.Tensor]:
        logits = x.tanh().clone() if cloned else x.tanh()
        if make.is_reference:
            loss = F.cross_entropy(logits, labels)
        else:
            loss = LigerCrossEntropyFunction.apply(logits, labels, None)[0]
        return {"loss": loss, **make.grads(loss, {"x": x})}

    return step

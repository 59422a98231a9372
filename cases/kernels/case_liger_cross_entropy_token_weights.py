from __future__ import annotations

import inspect

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/pull/680",
    family="kernels",
    symptom="grad_x off by",
    differs="The tokens' weights are random.",
    workaround="Use torch's cross_entropy where tokens are weighted.",
    variants={"reported": {}, "mean": {"reduction": "mean"}},
    needs=("liger_kernel", "triton"),
)
def liger_cross_entropy_token_weights(make: Make, *, reduction: str = "none") -> Step:
    """Liger's cross entropy with reduction="none", whose tokens' losses get unequal weights."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    if "weight" not in inspect.signature(LigerCrossEntropyFunction.forward).parameters:
        make.skip("needs liger-kernel 0.5.3 or newer")
    x, labels = make.randn(16, 128, requires_grad=True), make.randint(128, (16,))

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            loss = F.cross_entropy(x, labels, reduction=reduction)
        else:
            arguments = (x.clone(), labels, None, -100, 0.0, 0.0, reduction)
            loss = LigerCrossEntropyFunction.apply(*arguments)[0]
        return {"loss": loss, **make.grads(loss, {"x": x})}

    return step

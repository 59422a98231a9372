from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/issues/1373",
    family="kernels",
    symptom="grad_p off by",
    differs="The last slots of the vocabulary are padding, which is zero in both distributions.",
    workaround="Cut the padding off, or mask the gradient where the two are equal.",
    variants={"reported": {}, "no_padding": {"padding": 0}},
    needs=("liger_kernel.ops.tvd", "triton"),
)
def liger_tvd_ties(make: Make, *, padding: int = 16) -> Step:
    """Backward of Liger's total variation distance, where the two distributions are equal."""
    from liger_kernel.ops.tvd import LigerTVDLossFunction

    p, q = (make.tensor(F.pad(torch.randn(4, 48).softmax(-1), (0, padding))) for _ in range(2))
    p.requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        loss = (
            (p - q).abs().sum(-1).mean() / 2
            if make.is_reference
            else LigerTVDLossFunction.apply(p, q)
        )
        return {"loss": loss, **make.grads(loss, {"p": p})}

    return step

from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/183815",
    family="conv",
    symptom="step time far above",
    differs=(
        "The batch is 2, not 8. Where oneDNN has no bfloat16 kernel, every such convolution is "
        "slow, so the case skips. The control is undilated, not float32: a processor that emulates "
        "bfloat16 takes three times as long for it at any dilation."
    ),
    workaround="Run dilated convolutions in float32.",
    devices="cpu",
    min_torch="2.1",  # Older releases cannot say whether oneDNN runs bfloat16.
    reaches={"cpu-onednn": "onednn"},
    variants={
        "reported": Variant(control=Control("undilated")),
        "undilated": {"dilation": 1},
        "float32": {"dtype": torch.float32},
    },
)
def conv2d_dilated_bf16_slow(
    make: Make,
    *,
    batch: int = 2,
    size: int = 112,
    dilation: int = 2,
    dtype: torch.dtype = torch.bfloat16,
) -> Step:
    """A dilated 7x7 bfloat16 convolution, against the same with no dilation."""
    in_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not make.is_reference and not (in_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        make.skip("needs oneDNN and a processor on which it runs bfloat16, such as AVX-512")
    x, weight = (
        make.randn(batch, 16, size, size, dtype=dtype),
        make.randn(32, 16, 7, 7, dtype=dtype),
    )

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv2d(x, weight, dilation=dilation)}

    return step

from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/pull/804",
    family="kernels",
    symptom=("illegal memory access", "y off by", "y has"),
    differs="It is just past the limit, and the last rows of the forward pass are checked.",
    workaround="Split the tokens.",
    variants={"reported": Variant(faults_gpu=True), "rows_524288": {"rows": 2**19}},
    devices="cuda",
    memory=10,
    needs=("liger_kernel", "triton"),
)
def liger_rms_norm_past_2g(make: Make, *, rows: int = 2**19 + 4, width: int = 4096) -> Step:
    """Liger's RMS norm of more than 2**31 elements, as in a context of a million tokens."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from torch.distributed import tensor  # noqa: F401  Some releases use it without importing it.

    last, weight = make.randn(8, width, dtype=torch.float16), make.randn(width, dtype=torch.float16)
    x = last if make.is_reference else F.pad(last, (0, 0, rows - 8, 0))

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight}
        return {"y": LigerRMSNormFunction.apply(x, weight, 1e-6)[-8:].clone()}

    return step

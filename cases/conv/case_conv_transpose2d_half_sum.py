from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/153276",
    family="conv",
    symptom="y off by",
    differs="The report compares two devices; here each is judged against float64.",
    workaround="Convolve in float32.",
    min_torch="2.2",
    variants={"reported": Variant(devices="cuda"), "one_plane": {"batch": 1, "outputs": 1}},
)
def conv_transpose2d_half_sum(make: Make, *, batch: int = 9, outputs: int = 11) -> Step:
    """A deterministic float16 transposed convolution that sums thousands of like-signed terms."""
    torch.backends.cudnn.deterministic = True
    x = make.tensor(torch.rand(batch, 9, 20, 52) * 14 - 1, torch.float16)
    weight = make.tensor(torch.rand(9, outputs, 12, 84) - 2, torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose2d(x, weight, padding=12)}

    return step
